"""tilefwk: an autotuner for the tilings of Ascend NPU kernels."""
