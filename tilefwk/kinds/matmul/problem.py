"""A matmul as the kernel sees it: groups of rows, each multiplied by one matrix of weights.

A plain product is one group, a batch is many equal ones, and each expert with tokens is one.
"""

from collections import Counter
from typing import NamedTuple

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


class GroupedProduct(NamedTuple):
    """`rows`, `n` and `k` are at least 1, so that an empty op needs no arithmetic of its own."""

    op: MatmulOp
    groups_by_rows: dict[int, int]
    empty: bool
    groups: int
    total_rows: int
    padded_rows: int  # the same, with each group in whole fractals
    rows: int  # of the largest group
    n: int
    k: int
    element_bytes: float  # of both operands on chip; narrower weights are widened on the way
    weight_bytes: float  # of one element of B in memory
    out_bytes: float
    a_bytes: int
    b_bytes: float  # the weights that are read: an expert without tokens costs nothing
    output_bytes: int
    fractal_k: int
    alignments: tuple[int, int, int]  # of base M, N and K
    macs_against_fp16: float
    cube_cores: int
    # Each of these is of A, then of B.
    converted: tuple[bool, bool] = (False, False)  # to FRACTAL_NZ, before the product starts
    resident: tuple[bool, bool] = (False, False)  # in L1, from the first task to the last

    @classmethod
    def of(cls, op: MatmulOp, cube_cores: int) -> "GroupedProduct":
        output_bytes = op.output.size_bytes
        if not output_bytes:
            by_rows = {1: 1}
        elif op.group_tokens:
            by_rows = dict(Counter(filter(None, op.group_tokens)))
        else:
            by_rows = {op.batch * op.m: 1} if stacks_rows(op) else {op.m: op.batch}
        groups = total_rows = padded_rows = 0
        for rows, count in by_rows.items():
            groups += count
            total_rows += count * rows
            padded_rows += count * round_up(rows, FRACTAL)
        a_bits, b_bits = dtype_bits(op.dtype[0]), dtype_bits(op.dtype[1])
        # Blocks are whole fractals, and whole 32-byte rows along a contiguous axis.
        fractal_k = 8 * FRACTAL_ROW_BYTES // a_bits
        unit = max(FRACTAL, fractal_k)
        return cls(
            op,
            by_rows,
            empty=not output_bytes,
            groups=groups,
            total_rows=total_rows,
            padded_rows=padded_rows,
            rows=max(by_rows),
            n=op.n or 1,
            k=op.k or 1,
            element_bytes=a_bits / 8,
            weight_bytes=b_bits / 8,
            out_bytes=dtype_bits(op.out_dtype) / 8,
            a_bytes=op.a.size_bytes,
            b_bytes=(1 if op.shared == "b" else groups) * op.n * op.k * (b_bits / 8),
            output_bytes=output_bytes,
            fractal_k=fractal_k,
            alignments=(unit if op.trans_a else FRACTAL, FRACTAL if op.trans_b else unit, unit),
            macs_against_fp16=_MACS_AGAINST_FP16[a_bits],
            cube_cores=cube_cores,
        )

    def row_blocks(self, base_m: Numbers) -> Numbers:
        """Blocks along M in all groups together; no block spans two groups."""
        if len(self.groups_by_rows) == 1:
            return self.groups * ceil_div(self.rows, base_m)
        rows, counts = np.array(list(self.groups_by_rows.items())).T
        heights, position = np.unique(base_m, return_inverse=True)
        blocks = (ceil_div(rows, heights[:, None]) @ counts)[position]
        return blocks.reshape(base_m.shape) if isinstance(base_m, np.ndarray) else blocks.item()

    @property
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

    @property
    def widens_weights(self) -> bool:
        return self.weight_bytes < self.element_bytes

    @property
    def scales_on_vector(self) -> bool:
        """FixPipe scales integer sums to fp16 or int8 itself; other types need the vector cores."""
        return self.op.dtype[0].startswith("int") and self.op.out_dtype in ("bf16", "fp32")

    @property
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
