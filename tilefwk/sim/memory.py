"""What the cores share: HBM and L2."""

import numpy as np

from tilefwk.base.arithmetic import Floats, Numbers, clamp
from tilefwk.base.hardware import ARCH_A2, Chip

BYTES_PER_US_PER_TBPS = 1e6
_L2_SHARE_OF_PEAK_A2 = 5.2 / 8  # the vendor's copy samples reach 5.2 of the profiler's 8 TB/s


def hbm_us(chip: Chip, moved_bytes: Numbers, efficiency: Numbers = 1.0) -> Numbers:
    """Reads and writes share one bandwidth; `efficiency` is the share of its peak reached."""
    return moved_bytes / (chip.hbm_tbps * BYTES_PER_US_PER_TBPS * efficiency)


def l2_us(chip: Chip, moved_bytes: Numbers) -> Numbers:
    share = _L2_SHARE_OF_PEAK_A2 if chip.npu_arch == ARCH_A2 else 1.0
    return moved_bytes / (chip.l2_tbps * BYTES_PER_US_PER_TBPS * share)


def l2_hit_share(chip: Chip, reuse_distance_bytes: Numbers, usable_share: Numbers = 1.0) -> Numbers:
    """The share of rereads that L2 serves, given the bytes touched between two reads.

    LRU makes this a cliff: all hit while the distance fits, and none from 1.5 times that on.
    """
    share = 3 - 2 * reuse_distance_bytes / (chip.l2_bytes * usable_share)
    return clamp(share, 0.0, 1.0)


def least_memory_us(chip: Chip, moved_bytes: float, warm: bool) -> float:
    """The roofline's memory side: peak HBM rate, or peak L2 rate for what may be there already.

    Even a cold kernel can leave its writes in L2, so callers count reads in full and pass only
    the writes that exceed L2.
    """
    cached_bytes = min(moved_bytes, chip.l2_bytes) if warm else 0
    from_l2_us = cached_bytes / (chip.l2_tbps * BYTES_PER_US_PER_TBPS)
    return float(max(hbm_us(chip, moved_bytes - cached_bytes), from_l2_us))


def contended_us(core_us: Numbers, memory_us: Numbers, overlap: Numbers) -> Numbers:
    """The slowest core's time once all cores contend for memory.

    A p-norm with p = `overlap`: near the larger of the two, and above it where they are close,
    since queues then stall cores that would otherwise hide their transfers.
    """
    if isinstance(core_us, float) and isinstance(memory_us, float):
        longer, shorter = max(core_us, memory_us, 1e-12), min(core_us, memory_us)
    else:
        longer = np.maximum(np.maximum(core_us, memory_us), 1e-12)
        shorter = np.minimum(core_us, memory_us)
    return longer * (1 + (shorter / longer) ** overlap) ** (1 / overlap)


def shared_memory_us(core_us: Floats, shares_us: Floats) -> Numbers:
    """The last core's end, where each spreads its share of the memory's time over its own.

    While the cores at work ask for more than the memory gives, they all slow down alike; one that
    ends leaves its share to the others. Cores lie along the last axis.
    """
    longest_first = np.argsort(-core_us, kind="stable")
    ends = np.take_along_axis(core_us, longest_first, -1)
    demands = np.take_along_axis(shares_us, longest_first, -1) / np.maximum(ends, 1e-12)
    return (-np.diff(ends, append=0.0) * np.maximum(demands.cumsum(-1), 1.0)).sum(-1)
