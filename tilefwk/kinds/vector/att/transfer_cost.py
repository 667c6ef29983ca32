"""What the vendor's model charges for loads and stores; figures.py names the source.

Sizes may be numbers or arrays, so a choice between formulas is a product with its condition.
"""

from dataclasses import dataclass
from typing import TypeAlias

from tilefwk.base.arithmetic import Numbers
from tilefwk.kinds.vector.att.figures import Bandwidth

BLOCK_BYTES = 32
V1_LARGE_LOAD_BYTES = 25_000
_V2_MAX_GAP_BYTES = 4096

Copy: TypeAlias = tuple[Numbers, Numbers, Numbers, float]
"""One call of a transfer, after contiguous rows have been merged.

It is the rows, the elements in one, the elements skipped between two, and an element's bytes.
"""


@dataclass(slots=True)
class Traffic:
    """Calls on one pipe, summed into the terms that depend differently on the block dim."""

    small: Bandwidth
    large: Bandwidth
    fixed: Numbers = 0.0
    per_block: Numbers = 0.0
    small_bytes: Numbers = 0.0
    large_bytes: Numbers = 0.0

    def cycles(self, blocks: Numbers) -> Numbers:
        small, large = self.small, self.large
        return (
            self.fixed
            + self.per_block * blocks
            + self.small_bytes / (small.base + small.shared / blocks)
            + self.large_bytes / (large.base + large.shared / blocks)
        )


def add_v1_load(traffic: Traffic, copy: Copy, calls: Numbers) -> None:
    rows, length, gap, element_bytes = copy
    row_bytes = length * element_bytes
    size = rows * row_bytes
    large = size >= V1_LARGE_LOAD_BYTES
    padded = (size < V1_LARGE_LOAD_BYTES) & (rows > 1) & (row_bytes < BLOCK_BYTES)
    traffic.fixed += calls * (27.01 + (1 - padded) * 0.07 * rows * (gap % 256))
    traffic.large_bytes += calls * large * size
    traffic.small_bytes += calls * (padded * rows * 512 + (1 - large - padded) * size)


def add_v1_store(traffic: Traffic, copy: Copy, calls: Numbers) -> None:
    rows, length, gap, element_bytes = copy
    row_bytes = length * element_bytes
    size = rows * row_bytes
    aligned = row_bytes % BLOCK_BYTES == 0
    long = (1 - aligned) * (length > 512)
    tiny = row_bytes < BLOCK_BYTES
    middle = 1 - aligned - long - tiny
    traffic.fixed += calls * (
        aligned * (12.09 + 0.02 * rows * (gap % 256))
        + long * 256
        + middle * (1.3 + size / 2)
        + tiny * (12.09 + rows * (96.24 - 2.2 * row_bytes))
    )
    traffic.per_block += calls * tiny * rows * (8.89 - 0.101 * row_bytes)
    traffic.large_bytes += calls * (aligned * size + long * (size - 512))


def add_v2_load(traffic: Traffic, copy: Copy, calls: Numbers) -> None:
    rows, length, gap, element_bytes = copy
    row_bytes = length * element_bytes
    size = rows * (row_bytes + ((gap > 0) & (row_bytes < 128)) * (128 - row_bytes))
    traffic.fixed += calls * (160 + 0.005 * rows * _capped(gap * element_bytes))
    traffic.large_bytes += calls * (length > 256) * size
    traffic.small_bytes += calls * (length <= 256) * size


def add_v2_store(traffic: Traffic, copy: Copy, calls: Numbers) -> None:
    rows, length, gap, element_bytes = copy
    traffic.fixed += calls * (160 + 0.0385 * rows * _capped(gap * element_bytes))
    traffic.large_bytes += calls * rows * (length * element_bytes)


def _capped(gap_bytes: Numbers) -> Numbers:
    return gap_bytes - (gap_bytes > _V2_MAX_GAP_BYTES) * (gap_bytes - _V2_MAX_GAP_BYTES)
