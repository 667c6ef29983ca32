"""The stock MatMulV3 of A2 and A3: its own tiling rule, and what its knowledge bank can hold."""
