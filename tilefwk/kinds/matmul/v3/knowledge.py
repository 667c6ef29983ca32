"""A tiling as MatMulV3 takes it, and the figures of a product that its rules read."""

from typing import NamedTuple

from tilefwk.base.arithmetic import Numbers
from tilefwk.base.hardware.chip import ARCH_A2, KIB, Chip
from tilefwk.kinds.matmul.record import ALIGNED_BYTES, CONVERTED_ON_THE_FLY, LONGEST_ROW, MatmulOp

# The values of `tilingEnable`. A record of ours holds only the first two.
BASE, CORES_SPLIT_K = 0, 3
CORES_SPLIT_K_NZ_OUTPUT = 2003
OWN_SPLIT_K, OWN_SPLIT_K_SLIM, OWN_SPLIT_K_THROUGH_L1 = 2, 5, 6
A_RESIDENT, B_RESIDENT = 10, 20
NARROW_OUTPUT, NARROW_NZ_OUTPUT = 1020, 2020


class Knowledge(NamedTuple):
    """The bank's 23 fields in the vendor's order: one tiling, or a column of values for each."""

    usedCoreNum: Numbers
    singleCoreM: Numbers
    singleCoreN: Numbers
    singleCoreK: Numbers
    baseM: Numbers
    baseN: Numbers
    baseK: Numbers
    depthA1: Numbers
    depthB1: Numbers
    stepM: Numbers
    stepN: Numbers
    iterateOrder: Numbers
    stepKa: Numbers
    stepKb: Numbers
    dbL0A: Numbers
    dbL0B: Numbers
    dbL0C: Numbers
    l2MTileCnt: Numbers
    l2NTileCnt: Numbers
    l2MTileBlock: Numbers
    l2NTileBlock: Numbers
    l2IterateOrder: Numbers
    tilingEnable: Numbers


class Conversions(NamedTuple):
    """The operands that the vector cores first convert to FRACTAL_NZ, through the workspace."""

    a: bool = False
    b: bool = False


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    width: int  # bytes of an element
    trans_a: bool
    trans_b: bool
    bias: bool
    fractal_b: bool
    cores: int
    l2_bytes: int

    @classmethod
    def of(cls, op: MatmulOp, chip: Chip) -> "Shape":
        width, fractal_b = 4 if op.out_dtype == "fp32" else 2, op.weight_format == "FRACTAL_NZ"
        switches = op.trans_a, op.trans_b, op.bias, fractal_b
        return cls(op.m, op.n, op.k, width, *switches, chip.cube_cores, chip.l2_bytes)

    @property
    def transposes(self) -> str:
        return "NT"[self.trans_a] + "NT"[self.trans_b]

    @property
    def is_fp32(self) -> bool:
        return self.width == 4

    @property
    def a_axes(self) -> tuple[int, int]:
        """The outer size, then the inner one, which is contiguous."""
        return (self.k, self.m) if self.trans_a else (self.m, self.k)

    @property
    def b_axes(self) -> tuple[int, int]:
        return (self.n, self.k) if self.trans_b else (self.k, self.n)

    def is_aligned(self, size: int) -> bool:
        return size * self.width % ALIGNED_BYTES == 0

    @property
    def conversions(self) -> Conversions:
        """Say which operands are converted.

        That follows from the shape; only the default rule ever cancels one.
        """
        m, n, k = self.m, self.n, self.k
        if self.trans_b:
            is_listed = self.transposes == "NT" and self.cores == 24 and k == 16384
            is_listed = is_listed and 4096 <= m <= 4480 and n >= 7168
        else:
            is_listed = n % 16384 == 0 and k >= 6656 and m >= (4096 if self.cores == 24 else 4097)
        converts_b = self._needs_conversion(*self.b_axes) or (is_listed and not self.is_fp32)
        return Conversions(self._needs_conversion(*self.a_axes), converts_b and not self.fractal_b)

    def _needs_conversion(self, outer: int, inner: int) -> bool:
        row_bytes, is_unaligned = inner * self.width, not self.is_aligned(inner)
        if row_bytes in CONVERTED_ON_THE_FLY:
            return False
        if (is_unaligned or inner > LONGEST_ROW) and not (self.is_fp32 and inner < LONGEST_ROW):
            return True
        short_bytes = 512 if inner % 4 == 0 else 384 if inner % 2 == 0 else 192
        return outer > 8192 and inner > 1 and is_unaligned and row_bytes <= short_bytes


def splits_k_over_cores(kernel: Numbers) -> Numbers:
    return (kernel == CORES_SPLIT_K) | (kernel == CORES_SPLIT_K_NZ_OUTPUT)


def splits_own_k(kernel: int) -> bool:
    return kernel in (OWN_SPLIT_K, OWN_SPLIT_K_SLIM, OWN_SPLIT_K_THROUGH_L1)


def has_known_rule(chip: Chip) -> bool:
    """The rule is written for 20 or 24 cores with the buffers of A2 and A3."""
    buffers = chip.l1_bytes, chip.l0a_bytes, chip.l0b_bytes, chip.l0c_bytes
    is_usual = buffers == (512 * KIB, 64 * KIB, 64 * KIB, 128 * KIB)
    return chip.npu_arch == ARCH_A2 and chip.cube_cores in (20, 24) and is_usual
