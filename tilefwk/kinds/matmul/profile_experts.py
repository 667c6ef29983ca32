"""The tokens of each expert of a profiled grouped matmul, which no profile records.

Under expert parallelism the rows are a buffer's capacity, and most of them are empty. The cube's
busy time then bounds the tokens, and the duration bounds the experts whose weights were read.
"""

from bisect import bisect_left
from collections.abc import Callable

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.base.limits import MAX_EXPERTS
from tilefwk.kinds.matmul.cost import roofline_us
from tilefwk.kinds.matmul.problem import FRACTAL, GroupedProduct
from tilefwk.kinds.matmul.record import MatmulOp
from tilefwk.kinds.profiled import ProfiledKernel

_COUNTER_SLACK = 1.05
_USUAL_SHARE_OF_ROOFLINE = 0.7  # that matmuls of a few rows reach in real profiles


def with_likely_tokens(
    op: MatmulOp, experts: int, kernel: ProfiledKernel, placed: Callable[[MatmulOp], MatmulOp]
) -> MatmulOp:
    """`op` is the product of all the rows with one expert. `placed` gives an op its L2 state."""
    if not 1 <= experts <= MAX_EXPERTS:
        raise InputError(f"the weights hold {experts} experts, not from 1 to {MAX_EXPERTS}")

    def spread(tokens: int, busy: int, *notes: str) -> MatmulOp:
        each, extra = divmod(tokens, busy)
        groups = [each + (expert < extra) for expert in range(busy)] + [0] * (experts - busy)
        changed = {"m": tokens, "group_tokens": groups, "assumed": (*op.assumed, *notes)}
        return placed(MatmulOp.parse(op.model_dump() | changed))

    evenly = f"tokens per expert are not recorded: {op.m} spread evenly over {experts}"
    full = spread(op.m, experts, *[evenly] * (experts > 1))
    chip, duration_us = kernel.chip, kernel.duration_us
    if not (chip and duration_us and kernel.most_macs and op.m * op.n * op.k):
        return full
    speed = GroupedProduct.of(op, chip.cube_cores).macs_against_fp16
    most_rows = kernel.most_macs * speed / (op.n * op.k)
    if op.m <= _COUNTER_SLACK * most_rows and _least_us(full, chip) <= duration_us:
        return full

    # A busy expert takes a whole fractal of rows on the cube, however few tokens it has.
    tokens = max(min(op.m, int(most_rows)), 1)
    most_busy = min(experts, tokens, max(int(most_rows) // FRACTAL, 1))
    usual_us = _USUAL_SHARE_OF_ROOFLINE * duration_us
    busy = _largest(most_busy, lambda n: _least_us(spread(n, n), chip) <= usual_us)
    tokens = _largest(tokens, lambda n: _least_us(spread(n, min(n, busy)), chip) <= duration_us)
    busy = min(busy, tokens)
    guess = (
        f"the {op.m} rows are a buffer's capacity: the profile's times allow about {tokens} "
        f"tokens, spread evenly over {busy} of the {experts} experts"
    )
    return spread(tokens, busy, guess)


def _least_us(op: MatmulOp, chip: Chip) -> float:
    return roofline_us(GroupedProduct.of(op, chip.cube_cores), chip)


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """From 1 to `most`; 1 if none fits."""
    return max(bisect_left(range(1, most + 1), True, key=lambda count: not fits(count)), 1)
