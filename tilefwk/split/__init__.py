"""The attention splitter: shares a batch's grid of blocks among cores. numba loads on demand."""

from tilefwk.split.geometry import Stretch, block_weight
from tilefwk.split.policies import POLICIES, BlockTimes, Policy, describe_grid, split, split_words
from tilefwk.split.problem import UNLIMITED_TOKENS, SplitProblem, TileParams
from tilefwk.split.result import (
    EndPoint,
    FlashDecodeResult,
    SplitResult,
    end_point_faults,
    flash_decode_records,
    unpack,
)
from tilefwk.split.runner import Loop, compile_splitter, followed_by, without_stalls

__all__ = [
    "POLICIES",
    "UNLIMITED_TOKENS",
    "BlockTimes",
    "EndPoint",
    "FlashDecodeResult",
    "Loop",
    "Policy",
    "SplitProblem",
    "SplitResult",
    "Stretch",
    "TileParams",
    "block_weight",
    "compile_splitter",
    "describe_grid",
    "end_point_faults",
    "flash_decode_records",
    "followed_by",
    "split",
    "split_words",
    "unpack",
    "without_stalls",
]
