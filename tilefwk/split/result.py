"""What the splitter answers, under the vendor's field names. Arrays hold their used entries."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilefwk.base.errors import InputError
from tilefwk.split import geometry, loops
from tilefwk.split.problem import SplitProblem, TileParams

EndPoint = tuple[int, int, int]
"""Head, row and absolute column of the first block that a core does not take."""


class FlashDecodeResult(NamedTuple):
    """A reduction task for each row that is cut between cores, and the vectors that merge them."""

    bn2_idx_of_fd_head: tuple[int, ...]  # per task: its head
    gs1_idx_of_fd_head: tuple[int, ...]  # its row
    s2_split_num_of_fd_head: tuple[int, ...]  # its parts
    gs1_split_num_of_fd_head: tuple[int, ...]  # its slices
    gs1_last_part_size_of_fd_head: tuple[int, ...]  # the height of its last slice
    gs1_idx_end_of_fd_head: tuple[int, ...]  # per vector: its last task, inclusive
    gs1_idx_end_of_fd_head_split: tuple[int, ...]  # and the last slice of that task, inclusive
    s2_split_start_idx_of_core: tuple[int, ...]  # per core: earlier parts of its first row


class SplitResult(NamedTuple):
    used_core_num: int
    vec_cube_ratio: int
    bn2_end: tuple[int, ...]
    gs1_end: tuple[int, ...]
    s2_end: tuple[int, ...]
    max_cost: int  # the heaviest core: in the vendor's weight, but ticks under `timed`
    num_of_fd_head: int
    max_s2_split_num: int
    used_vec_num_of_fd: int
    fd_res: FlashDecodeResult

    @property
    def ends(self) -> tuple[EndPoint, ...]:
        return tuple(zip(self.bn2_end, self.gs1_end, self.s2_end, strict=True))

    def as_json(self) -> dict[str, Any]:
        return _with_lists(self._asdict()) | {"fd_res": _with_lists(self.fd_res._asdict())}


def _with_lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: list(one) if isinstance(one, tuple) else one for name, one in fields.items()}


def unpack(words: geometry.Words, width: int, ratio: int) -> SplitResult:
    """Read the words of `loops.make_plan`, whose arrays follow in the order of their names."""
    plan = tuple(words if isinstance(words, list) else words.tolist())
    cores, max_cost, tasks, vectors = plan[: loops.ARRAYS]
    at = range(loops.ARRAYS, loops.ARRAYS + (loops.VECTOR_ENDS + 1) * width, width)
    head, row, column, start, task_head, task_row, parts, slices, last_slice, task_ends = at
    slice_ends = task_ends + width * ratio
    part_counts = plan[parts : parts + tasks]
    flash_decode = FlashDecodeResult(
        plan[task_head : task_head + tasks],
        plan[task_row : task_row + tasks],
        part_counts,
        plan[slices : slices + tasks],
        plan[last_slice : last_slice + tasks],
        plan[task_ends : task_ends + vectors],
        plan[slice_ends : slice_ends + vectors],
        plan[start : start + cores],
    )
    return SplitResult(
        cores,
        ratio,
        plan[head : head + cores],
        plan[row : row + cores],
        plan[column : column + cores],
        max_cost,
        tasks,
        max(part_counts) if tasks else 0,
        vectors,
        flash_decode,
    )


def end_point_faults(
    problem: SplitProblem, params: TileParams, ends: Sequence[EndPoint]
) -> list[str]:
    """Why the kernel, which steps along the grid until it equals its end, would not stop there."""
    words, faults = problem.word_list, []
    previous = (0, 0, 0)
    for core, end in enumerate(ends):
        if not _on_grid(words, params, *end):
            faults.append(f"core {core} ends at {end}, which is not on the grid")
        elif end < previous or (end == previous and len(ends) > 1):
            faults.append(f"core {core} ends at {end}, which is not after its start {previous}")
        previous = end
    return faults if ends else ["the plan uses no core"]


def _on_grid(words: list[int], params: TileParams, head: int, row: int, column: int) -> bool:
    batch, request = words[geometry.BATCH], head // words[geometry.HEADS]
    if (row, column) == (0, 0) and 0 <= head <= batch * words[geometry.HEADS]:
        return True  # a head's start; the vendor also ends here when the head has no rows
    if not 0 <= request < batch:
        return False
    q, k = words[geometry.LENGTHS + request], words[geometry.LENGTHS + batch + request]
    if not 0 <= row * params.m_base_size < q * words[geometry.GROUP]:
        return False
    lo, hi = geometry.row_span(words, q, k, row, params.m_base_size, params.s2_base_size)[1:3]
    return lo <= column < (hi or 1)


def flash_decode_records(
    problem: SplitProblem, params: TileParams, ends: Sequence[EndPoint], vec_cube_ratio: int
) -> FlashDecodeResult:
    """The records that these end points call for. Its cost grows with cores, not rows."""
    if faults := end_point_faults(problem, params, ends):
        raise InputError(faults[0], "split the problem again")
    width = len(ends)
    plan = loops.empty_plan(width, vec_cube_ratio)
    for core, end in enumerate(ends):
        loops.set_end(plan, width, core, *end)
    loops.record_cuts(problem.word_list, *params, plan, width)
    loops.share_reductions(vec_cube_ratio, plan, width)
    return unpack(plan, width, vec_cube_ratio).fd_res
