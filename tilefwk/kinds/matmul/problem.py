"""A matmul as the kernel sees it: groups of rows, each multiplied by one matrix of weights.

A plain product is one group, a batch is many equal ones, and each expert with tokens is one.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilefwk.base.arithmetic import Numbers, ceil_div, round_up
from tilefwk.base.dtypes import dtype_bits
from tilefwk.base.limits import MAX_MATMUL_AXIS
from tilefwk.kinds.matmul.record import MatmulOp

FRACTAL = 16  # rows and columns of the cube's unit of work
FRACTAL_ROW_BYTES = 32  # and its depth along K
ACCUMULATOR_BYTES = 4
_FIXPIPE_SCALE_BYTES = 8
_MACS_AGAINST_FP16 = {32: 0.25, 16: 1.0, 8: 2.0, 4: 4.0}  # by operand bits


@dataclass(frozen=True)
class GroupedProduct:
    """`rows`, `n` and `k` are at least 1, so that an empty op needs no arithmetic of its own."""

    op: MatmulOp
    groups_by_rows: dict[int, int]
    rows: int  # of the largest group
    n: int
    k: int
    element_bytes: float  # of both operands on chip; narrower weights are widened on the way
    weight_bytes: float  # of one element of B in memory
    out_bytes: float
    macs_against_fp16: float
    cube_cores: int
    # Each of these is of A, then of B.
    converted: tuple[bool, bool] = (False, False)  # to FRACTAL_NZ, before the product starts
    resident: tuple[bool, bool] = (False, False)  # in L1, from the first task to the last

    @classmethod
    def of(cls, op: MatmulOp, cube_cores: int) -> "GroupedProduct":
        if op.group_tokens:
            groups = dict(Counter(filter(None, op.group_tokens)))
        elif stacks_rows(op):
            groups = {op.batch * op.m: 1}
        else:
            groups = {op.m: op.batch}
        groups = groups if op.output.elements else {1: 1}
        a_bits, b_bits, out_bits = map(dtype_bits, (*op.dtype, op.out_dtype))
        sizes = max(groups), max(op.n, 1), max(op.k, 1)
        widths = a_bits / 8, b_bits / 8, out_bits / 8
        return cls(op, groups, *sizes, *widths, _MACS_AGAINST_FP16[a_bits], cube_cores)

    @cached_property
    def empty(self) -> bool:
        return self.op.output.elements == 0

    @cached_property
    def groups(self) -> int:
        return sum(self.groups_by_rows.values())

    @cached_property
    def total_rows(self) -> int:
        return sum(rows * count for rows, count in self.groups_by_rows.items())

    @cached_property
    def padded_rows(self) -> int:
        return sum(round_up(rows, FRACTAL) * count for rows, count in self.groups_by_rows.items())

    def row_blocks(self, base_m: Numbers) -> Numbers:
        """Blocks along M in all groups together; no block spans two groups."""
        if len(self.groups_by_rows) == 1:
            return self.groups * ceil_div(self.rows, base_m)
        rows, counts = np.array(list(self.groups_by_rows.items())).T
        heights, position = np.unique(base_m, return_inverse=True)
        return (ceil_div(rows, heights[:, None]) @ counts)[position].reshape(np.shape(base_m))

    @cached_property
    def fractal_k(self) -> int:
        return int(FRACTAL_ROW_BYTES / self.element_bytes)

    @cached_property
    def alignments(self) -> tuple[int, int, int]:
        """Return the alignments of base M, N and K.

        They are whole fractals, and whole 32-byte rows along a contiguous axis.
        """
        contiguous = max(FRACTAL, self.fractal_k)
        along_m = contiguous if self.op.trans_a else FRACTAL
        return along_m, FRACTAL if self.op.trans_b else contiguous, contiguous

    @cached_property
    def pitch_bytes(self) -> tuple[float, float]:
        """Return the bytes from one stored row to the next, in A and in B."""
        a_pitch = (self.rows if self.op.trans_a else self.k) * self.element_bytes
        b_pitch = (self.k if self.op.trans_b else self.n) * self.weight_bytes
        return (
            FRACTAL_ROW_BYTES if self.converted[0] else a_pitch,
            FRACTAL_ROW_BYTES if self.has_fractal_b else b_pitch,
        )

    @property
    def has_fractal_b(self) -> bool:
        return self.op.weight_format == "FRACTAL_NZ" or self.converted[1]

    @cached_property
    def a_bytes(self) -> int:
        return self.op.a.size_bytes

    @cached_property
    def b_bytes(self) -> float:
        """The weights that are read: an expert without tokens costs nothing."""
        matrices = 1 if self.op.shared == "b" else self.groups
        return matrices * self.op.n * self.op.k * self.weight_bytes

    @cached_property
    def output_bytes(self) -> int:
        return self.op.output.size_bytes

    @property
    def widens_weights(self) -> bool:
        return self.weight_bytes < self.element_bytes

    @property
    def scales_on_vector(self) -> bool:
        """FixPipe scales integer sums to fp16 or int8 itself; other types need the vector cores."""
        return self.op.dtype[0].startswith("int") and self.op.out_dtype in ("bf16", "fp32")

    @cached_property
    def column_bytes(self) -> int:
        """What each column of a block keeps in L1: its bias, and the scale that FixPipe applies."""
        fixpipe_scales = self.op.scaled and not self.uses_vector
        return self.op.bias * ACCUMULATOR_BYTES + fixpipe_scales * _FIXPIPE_SCALE_BYTES

    @property
    def uses_vector(self) -> bool:
        return self.widens_weights or self.scales_on_vector


def stacks_rows(op: MatmulOp) -> bool:
    """Whether the batch is one tall product: shared weights, and rows that follow each other."""
    return op.shared == "b" and not op.trans_a and op.batch * op.m <= MAX_MATMUL_AXIS
