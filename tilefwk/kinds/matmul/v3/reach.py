"""Which products MatMulV3 runs. A closed function of CANN decides, so only a profile knows."""

from typing import NamedTuple

from tilefwk.kinds.matmul.record import OWN, V3, MatmulOp

_ASSUMED = "That is assumed from its shape; only a profile can tell."


class Reach(NamedTuple):
    has_bank: bool
    note: str


def reach_of(op: MatmulOp) -> Reach:
    """Say whether a bank reaches it, on a chip whose MatMulV3 reads one."""
    if op.operator == OWN:
        return Reach(False, "No bank reaches it: it is a kernel of your own.")
    if op.operator not in ("", V3):
        return Reach(False, f"No bank reaches it: it runs as {op.operator}.")
    if not op.suits_v3:
        problem = "only a single fp16, bf16 or fp32 product with that output type has a key"
        return Reach(False, f"No bank reaches it: {problem}.")
    if not (op.operator or op.is_likely_v3):
        return Reach(False, f"No bank reaches it: it runs as MatMulV2. {_ASSUMED}")
    if op.k % k_unit(op):
        problem = f"k is no multiple of {k_unit(op)}, so a record would also capture other lengths"
        return Reach(False, f"No bank can safely reach it: {problem} and sum them wrongly.")
    note = f"A bank reaches it: it runs as {V3}."
    return Reach(True, note if op.operator else f"{note} {_ASSUMED}")


def k_unit(op: MatmulOp) -> int:
    """Return the multiple to which the bank's key rounds k up."""
    return 8 if op.out_dtype == "fp32" else 16
