"""The tilings of attention, and the limits that the kernel's buffers set on them."""

import logging
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

from tilefwk.base.arithmetic import Numbers, round_up
from tilefwk.base.caching import cached_property
from tilefwk.base.hardware import ARCH_950, ARCH_A2, Chip, find_chip
from tilefwk.base.limits import MAX_ATTENTION_ROWS, MAX_ATTENTION_SCORES
from tilefwk.kinds.attention.record import LATENT_DIM, AttentionOp
from tilefwk.kinds.batches import SparseMode
from tilefwk.space import Check
from tilefwk.split import POLICIES, FlashDecodeResult, SplitProblem, TileParams

VENDOR, TIMED = map(POLICIES.index, ("vendor", "timed"))

MAX_BLOCK_SCORES = 512 * 512
SHORT_HEIGHT = 128  # up to here, the GQA kernel has a variant for wide blocks
WIDE_WIDTH, NARROW_WIDTH = 8192, 1024
MAX_FD_SLICE = 8
_COMPRESSED_MASK_MODES = (SparseMode.LEFT_UP_CAUSAL, SparseMode.RIGHT_DOWN_CAUSAL, SparseMode.BAND)
# The length of the tiling data's arrays: the vendor's on A2/A3; on the 950, its most cube cores.
CORE_SLOTS = {ARCH_A2: 26, ARCH_950: 36}
# The rows of max and sum that the merge can stage; on the 950, taken to serve all its cores.
_MERGE_ROWS = {ARCH_A2: 192, ARCH_950: 288}
_BUFFERS = ("ub_bytes", "l1_bytes", "l0a_bytes", "l0b_bytes", "l0c_bytes")

_Rule: TypeAlias = tuple[str, Numbers, Numbers, str]  # a name, the use, the limit and a message

log = logging.getLogger(__name__)


class Settings(NamedTuple):
    """A tiling by name; the checks take an array of candidates in each field."""

    m_base_size: Numbers
    s2_base_size: Numbers
    cores: Numbers
    policy: Numbers
    fd_slice: Numbers = MAX_FD_SLICE  # last, because the backward kernel has none

    @property
    def tiles(self) -> TileParams:
        return TileParams(self.m_base_size, self.s2_base_size, self.fd_slice)


class KernelBuffers(NamedTuple):
    """What differs among the kernels' buffers."""

    name: str
    key: int
    max_height: int
    has_wide_variant: bool = False
    merges: bool = True  # cut rows need a flash-decode merge


GQA = KernelBuffers("GQA", key=1, max_height=512, has_wide_variant=True)
MLA = KernelBuffers("MLA", key=2, max_height=256)
BACKWARD = KernelBuffers("backward", key=3, max_height=512, merges=False)


def split_problem(op: AttentionOp) -> SplitProblem:
    return SplitProblem(
        op.query_lengths,
        op.key_lengths,
        op.kv_heads,
        op.group,
        op.is_masked,
        op.sparse_mode,
        *op.tokens,
        op.prefix,
        is_s1g=op.training or op.layout not in ("BNSD", "NTD"),
    )


@cache
def _chip_limits(chip: Chip) -> tuple[int, int, int, int]:
    """Return the slots, cores, merge rows and vectors of a `Shape`, and warn of small buffers.

    The limits below are those of the stock kernels, whose buffers have fixed sizes.
    """
    usual = find_chip(chip.family)
    if small := [name for name in _BUFFERS if getattr(chip, name) < getattr(usual, name)]:
        log.warning(
            "the attention kernels are laid out for the %s family, and %s has smaller %s; "
            "its attention tilings are not checked against those",
            chip.family,
            chip.name,
            ", ".join(small),
        )
    slots = CORE_SLOTS[chip.npu_arch]
    vectors = min(chip.vector_cores_per_cube, 2)  # the arrays hold two for each core
    return slots, min(chip.cube_cores, slots), _MERGE_ROWS[chip.npu_arch], vectors


def _kernel_rules(
    settings: Settings, kernel: KernelBuffers, most_cores: int, mask_width: int, page: int
) -> Iterator[_Rule]:
    m, s, cores, policy, f = settings
    padded = (s + 31) // 32 * 32
    below_one = (m < 1) * 1 + (s < 1) + (cores < 1) + (f < 1)
    yield "positive", below_one, 0, "sizes and cores must be at least 1"
    yield "policy", (policy < 0) | (policy > TIMED), 0, "there is no such policy"
    yield "cores", cores, most_cores, "{used} cores, but the kernel can use {limit}"
    message = "m_base_size is {used}, but the softmax state holds {limit} queries"
    yield "softmax_state", m, kernel.max_height, message
    is_wide = (m <= SHORT_HEIGHT) & kernel.has_wide_variant
    score_bytes = 4 * (NARROW_WIDTH + is_wide * (WIDE_WIDTH - NARROW_WIDTH))
    message = "a row of scores takes {used} bytes, but at this m_base_size it may take {limit}"
    yield "score_row", 4 * padded, score_bytes, message
    message = "s2_base_size is {used}, but with this mask it may be {limit}"
    yield "mask_width", s, mask_width, message
    message = "a block has {used} scores, but the workspace holds {limit}"
    yield "block_scores", m * padded, MAX_BLOCK_SCORES, message
    if page:
        straddles = (s > page) & (s % page != 0)
        yield "whole_pages", straddles, 0, f"s2_base_size straddles pages of {page}"
    message = "fd_slice is {used}, but the merge holds {limit} queries"
    yield "fd_slice", f, MAX_FD_SLICE, message


@lru_cache(maxsize=4096)
def _kernel_allows(settings: Settings, limits: tuple[Any, ...]) -> bool:
    """No length enters these rules, so a server checks each tiling once."""
    return all(used <= limit for _, used, limit, _ in _kernel_rules(settings, *limits))


class Shape:
    """An op on a chip, in the figures that the vendor's host works with."""

    def __init__(self, op: AttentionOp, chip: Chip, kernel: KernelBuffers) -> None:
        self.op, self.chip, self.kernel = op, chip, kernel
        q_lens, kv_lens = op.q_lens, op.kv_lens
        self.s1 = q_lens if isinstance(q_lens, int) else max(q_lens)
        queries = q_lens * op.batch if isinstance(q_lens, int) else sum(q_lens)
        own_keys = kv_lens if isinstance(kv_lens, int) else max(kv_lens)
        self.merged_queries, self.longest_keys = queries * op.group, own_keys + op.prefix
        self.s2 = round_up(own_keys, op.page_size or 1) or 1024
        self.slots, self.cores, self.merge_rows, self.vectors = _chip_limits(chip)
        is_narrow = op.sparse_mode in _COMPRESSED_MASK_MODES
        self.mask_width = NARROW_WIDTH if is_narrow else WIDE_WIDTH
        self._limits = kernel, self.cores, self.mask_width, op.page_size

    @cached_property
    def problem(self) -> SplitProblem:
        return split_problem(self.op)

    @property
    def padded_dim(self) -> int:
        return round_up(min(self.op.head_dim, LATENT_DIM), 32)

    def _grid_size(self, m: Numbers, s: Numbers) -> tuple[Numbers, Numbers]:
        """Bound the rows and scores. A block counts as 64 x 1024 larger, for its fixed costs."""
        rows, columns = self.row_count(m + (m == 0)), self.longest_keys // (s + (s == 0)) + 1.0
        return rows, columns * rows * self.op.kv_heads * (m + 64) * (s + 1024)

    def checks(self, settings: Settings) -> Iterator[Check]:
        for rule in _kernel_rules(settings, *self._limits):
            yield Check(*rule, is_buffer=rule[0] == "score_row")
        rows, scores = self._grid_size(*settings[:2])
        message = "{used} rows of queries; tilefwk times {limit}"
        yield Check("grid_rows", rows, MAX_ATTENTION_ROWS, message)
        message = "{used} scores; tilefwk times {limit}"
        yield Check("grid_scores", scores, MAX_ATTENTION_SCORES, message)

    def allows(self, settings: Settings) -> bool:
        """The checks on one tiling, without NumPy or records: lookups wait for this."""
        if not _kernel_allows(settings, self._limits):
            return False
        rows, scores = self._grid_size(settings[0], settings[1])
        return bool(rows <= MAX_ATTENTION_ROWS and scores <= MAX_ATTENTION_SCORES)

    def row_count(self, height: Numbers) -> Numbers:
        """Return an upper bound of the rows, for one head of each request."""
        return self.merged_queries // height + self.op.batch

    def merge_check(self, tasks: FlashDecodeResult, fd_slice: int) -> Check:
        """The merge stages the max and sum of all parts of a slice at once."""
        rows = 0
        for task, parts in enumerate(tasks.s2_split_num_of_fd_head):
            is_sliced = tasks.gs1_split_num_of_fd_head[task] > 1
            height = fd_slice if is_sliced else tasks.gs1_last_part_size_of_fd_head[task]
            rows = max(rows, parts * height)
        message = "the parts of a slice need {used} bytes of max and sum, but {limit} fit"
        return Check("fd_parts", 32 * rows, 32 * self.merge_rows, message, is_buffer=True)

    def fitted_width(self, width: int, height: int = 1) -> int:
        """The widest legal s2_base_size up to `width`."""
        is_wide = self.kernel.has_wide_variant and height <= SHORT_HEIGHT
        most = MAX_BLOCK_SCORES // (height or 1) // 32 * 32
        width = min(width, self.mask_width, most, WIDE_WIDTH if is_wide else NARROW_WIDTH) or 1
        page = self.op.page_size
        return width // page * page if 0 < page < width else width

    def fitted_height(self, height: int, width: int) -> int:
        """The tallest legal m_base_size up to `height`."""
        padded = round_up(max(width, 1), 32)
        tallest = SHORT_HEIGHT if padded > NARROW_WIDTH else self.kernel.max_height
        return max(1, min(height, tallest, MAX_BLOCK_SCORES // padded))
