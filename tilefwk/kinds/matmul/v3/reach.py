"""Which products MatMulV3 runs. A closed function of CANN decides, so only a profile knows."""

from typing import TYPE_CHECKING, NamedTuple

from tilefwk.kinds.matmul.v3.knowledge import ALIGNED_BYTES, CONVERTED_ON_THE_FLY, LONGEST_ROW

if TYPE_CHECKING:
    from tilefwk.kinds.matmul.record import MatmulOp

V3 = "MatMulV3"
_ASSUMED = "That is assumed from its shape; only a profile can tell."


class Reach(NamedTuple):
    has_bank: bool
    note: str


def takes_v3_tilings(op: "MatmulOp", operator: str) -> bool:
    """Whether the op, were it run by this operator, is tuned in MatMulV3's space."""
    if not op.suits_v3:
        return False
    return operator == V3 if operator else not is_incremental(op) or _is_likely_v3(op)


def is_incremental(op: "MatmulOp") -> bool:
    """A Linear layer in decode, whose block MatMulV3 takes from MatMulV2's closed tiler."""
    is_linear = op.trans_b and not (op.trans_a or op.bias) and op.weight_format == "ND"
    row_bytes = 2 * op.k
    is_direct = row_bytes % ALIGNED_BYTES == 0 or row_bytes in CONVERTED_ON_THE_FLY
    return (
        is_linear and op.m <= 128 and op.out_dtype != "fp32" and is_direct and op.k <= LONGEST_ROW
    )


def reach_of(op: "MatmulOp") -> Reach:
    """On a chip whose MatMulV3 reads a bank."""
    if op.operator not in ("", V3):
        return Reach(False, f"No bank reaches it: it runs as {op.operator}.")
    if not op.suits_v3:
        problem = "only a single fp16, bf16 or fp32 product with that output type has a key"
        return Reach(False, f"No bank reaches it: {problem}.")
    if not (op.operator or _is_likely_v3(op)):
        return Reach(False, f"No bank reaches it: it runs as MatMulV2. {_ASSUMED}")
    if op.k % k_unit(op):
        problem = f"k is no multiple of {k_unit(op)}, so a record would also capture other lengths"
        return Reach(False, f"No bank can safely reach it: {problem} and sum them wrongly.")
    note = f"A bank reaches it: it runs as {V3}."
    return Reach(True, note if op.operator else f"{note} {_ASSUMED}")


def k_unit(op: "MatmulOp") -> int:
    """What the bank's key rounds k up to."""
    return 8 if op.out_dtype == "fp32" else 16


def _is_likely_v3(op: "MatmulOp") -> bool:
    """The shapes on which records acted on a 910B3, and those of a training profile."""
    shorter = min(op.m, op.n)
    is_large = shorter >= 1152 and op.k >= 1024 and op.out_dtype != "fp32"
    return is_large or op.k >= 27392 or (shorter <= 64 and op.k >= 16384)
