"""Attention in NumPy: whole, and block by block as the tiling data says.

Whatever the layout, tensors here are (tokens, heads, head size), with the requests end to end
and the prefix ahead of them in K and V.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from tilefwk.base.arithmetic import Integers, Mask, ceil_div
from tilefwk.kinds.attention.order.dealing import ROW_QUERIES, Dealer
from tilefwk.kinds.attention.space import Shape
from tilefwk.kinds.batches import SparseMode
from tilefwk.kinds.protocols import Array
from tilefwk.split import EndPoint, FlashDecodeResult, TileParams, describe_grid
from tilefwk.split.geometry import row_span

_HIDDEN = -1e30  # a masked score; finite, so that a row without keys gives no NaN
_REFERENCE_QUERIES = 256  # the reference takes this many at a time, to bound its memory


class _Part(NamedTuple):
    """Some queries of one KV head after some of their keys: an unnormalised softmax."""

    largest: Array
    total: Array
    output: Array

    def joined(self, other: "_Part") -> "_Part":
        largest = np.maximum(self.largest, other.largest)
        own, theirs = np.exp(self.largest - largest), np.exp(other.largest - largest)
        return _Part(
            largest,
            own * self.total + theirs * other.total,
            own * self.output + theirs * other.output,
        )

    @property
    def result(self) -> Array:
        return np.asarray(self.output / np.where(self.total > 0, self.total, 1))


class Batch:
    """The tensors of one launch, addressed by head and merged query as the grid is."""

    def __init__(self, shape: Shape, inputs: Sequence[Array]) -> None:
        self.shape, self.op, self.inputs = shape, shape.op, inputs
        self.q_starts = [0, *accumulate(shape.problem.q_lens)]
        self.k_starts = list(accumulate(shape.problem.kv_lens, initial=self.op.prefix))
        self.scale = self.op.head_dim**-0.5

    def lengths(self, head: int) -> tuple[int, int]:
        request, problem = head // self.op.kv_heads, self.shape.problem
        return problem.q_lens[request], problem.kv_lens[request] + self.op.prefix

    def queries(self, head: int, merged: Integers) -> tuple[Integers, Integers]:
        """Return where these merged queries are in Q: their tokens and their query heads."""
        request, kv_head = divmod(head, self.op.kv_heads)
        if self.shape.problem.is_s1g:
            token, member = np.divmod(merged, self.op.group)
        else:
            member, token = np.divmod(merged, self.lengths(head)[0])
        return self.q_starts[request] + token, kv_head * self.op.group + member

    def keys(self, head: int, keys: Integers) -> tuple[Integers, int]:
        request, kv_head = divmod(head, self.op.kv_heads)
        own = keys - self.op.prefix
        return np.where(own < 0, keys, self.k_starts[request] + own), kv_head

    def visible(self, head: int, merged: Integers, keys: Integers) -> Mask:
        op, (q, k) = self.op, self.lengths(head)
        tokens = self.queries(head, merged)[0] - self.q_starts[head // op.kv_heads]
        ends_align = op.sparse_mode >= SparseMode.RIGHT_DOWN_CAUSAL
        ahead = keys - tokens[:, None] - (k - q) * ends_align
        visible: Mask = (-op.tokens[0] <= ahead) & (ahead <= op.tokens[1])
        if op.sparse_mode == SparseMode.ALL_MASK:
            visible &= self.inputs[-1][np.ix_(tokens, keys)] <= 0
        if op.sparse_mode == SparseMode.TREE:  # its mask covers the draft tokens, the last keys
            drafts = keys - (k - q)
            visible &= (drafts < 0) | (self.inputs[-1][np.ix_(tokens, np.maximum(drafts, 0))] <= 0)
        return visible

    def scores(self, head: int, merged: Integers, keys: Integers) -> tuple[Array, Mask]:
        query, key = self.inputs[0][self.queries(head, merged)], self.inputs[1]
        visible = self.visible(head, merged, keys)
        scores = query @ key[self.keys(head, keys)].T * self.scale
        return np.where(visible, scores, _HIDDEN), visible

    def attend(self, head: int, merged: Integers, keys: Integers) -> _Part:
        scores, visible = self.scores(head, merged, keys)
        largest = scores.max(axis=1, keepdims=True, initial=_HIDDEN)
        weights = np.exp(scores - largest) * visible
        output = weights @ self.inputs[2][self.keys(head, keys)]
        return _Part(largest, weights.sum(axis=1, keepdims=True), output)

    def add_gradients(
        self, head: int, merged: Integers, keys: Integers, sums: Sequence[Array]
    ) -> None:
        """Add one block's gradients.

        They come from dO, the forward output and its log-sum-exp, which follow Q, K and V.
        """
        rows, columns = self.queries(head, merged), self.keys(head, keys)
        query, key, value, upstream, output, log_total = self.inputs[:6]
        scores, visible = self.scores(head, merged, keys)
        weights = np.exp(scores - log_total[rows]) * visible
        centre = (upstream[rows] * output[rows]).sum(axis=1, keepdims=True)
        slopes = weights * (upstream[rows] @ value[columns].T - centre) * self.scale
        sums[0][rows] += slopes @ key[columns]
        sums[1][columns] += slopes.T @ query[rows]
        sums[2][columns] += weights.T @ upstream[rows]

    def whole_rows(self) -> Iterator[tuple[int, Integers, Integers]]:
        for head in range(self.shape.problem.head_count):
            q, k = self.lengths(head)
            for start in range(0, q * self.op.group, _REFERENCE_QUERIES):
                stop = min(start + _REFERENCE_QUERIES, q * self.op.group)
                yield head, np.arange(start, stop), np.arange(k)

    def walk(
        self, tiles: TileParams, ends: Sequence[EndPoint]
    ) -> Iterator[tuple[int, int, int, Integers, list[Integers]]]:
        """Core, head, row, its queries and the keys of each block that this core takes of it."""
        words, m, s = self.shape.problem.word_list, tiles.m_base_size, tiles.s2_base_size
        for core, (start, end) in enumerate(zip([(0, 0, 0), *ends], ends, strict=False)):
            for head in range(start[0], min(end[0] + 1, self.shape.problem.head_count)):
                q, k = self.lengths(head)
                for row in range(ceil_div(q * self.op.group, m)):
                    height, lo, hi = row_span(words, q, k, row, m, s)[:3]
                    blocks = [
                        np.arange(column * s, min(column * s + s, k))
                        for column in range(lo, hi)
                        if start <= (head, row, column) < end
                    ]
                    if blocks:
                        yield core, head, row, row * m + np.arange(height), blocks

    def blank_output(self) -> Array:
        return np.full((*self.inputs[0].shape[:2], self.op.head_dim_v), np.nan)


def forward_untiled(batch: Batch) -> tuple[Array, Array]:
    """The output, and each query's log-sum-exp for the backward pass."""
    output = batch.blank_output()
    log_total = np.zeros((*output.shape[:2], 1))
    for head, merged, keys in batch.whole_rows():
        part, rows = batch.attend(head, merged, keys), batch.queries(head, merged)
        output[rows] = part.result
        log_total[rows] = part.largest + np.log(np.maximum(part.total, 1))
    return output, log_total


def forward_tiled(
    batch: Batch, tiles: TileParams, ends: Sequence[EndPoint], tasks: FlashDecodeResult
) -> Array:
    output, m = batch.blank_output(), tiles.m_base_size
    _zero_empty_rows(batch, tiles, output)
    cut_rows = list(zip(tasks.bn2_idx_of_fd_head, tasks.gs1_idx_of_fd_head, strict=True))
    workspace: dict[tuple[int, int], dict[int, _Part]] = defaultdict(dict)
    previous_core = -1
    for core, head, row, merged, blocks in batch.walk(tiles, ends):
        part = batch.attend(head, merged, blocks[0])
        for keys in blocks[1:]:
            part = part.joined(batch.attend(head, merged, keys))
        if (head, row) in cut_rows:
            slot = tasks.s2_split_start_idx_of_core[core] if core != previous_core else 0
            workspace[head, row][slot] = part
        else:
            output[batch.queries(head, merged)] = part.result
        previous_core = core
    size = tiles.gs1_base_size_of_fd
    vector_ends = zip(tasks.gs1_idx_end_of_fd_head, tasks.gs1_idx_end_of_fd_head_split, strict=True)
    last_unit = max(vector_ends, default=(-1, 0))
    for task, (head, row) in enumerate(cut_rows):
        slots = range(tasks.s2_split_num_of_fd_head[task])
        parts = [workspace[head, row][slot] for slot in slots if slot in workspace[head, row]]
        slices = tasks.gs1_split_num_of_fd_head[task]
        for piece in range(slices):
            if parts and (task, piece) <= last_unit:
                height = size if piece + 1 < slices else tasks.gs1_last_part_size_of_fd_head[task]
                rows = np.arange(len(parts[0].total))[piece * size : piece * size + height]
                output[batch.queries(head, row * m + rows)] = _merged(parts, rows)
    return output


def forward_dealt(batch: Batch, dealer: Dealer, order: Sequence[int]) -> Array:
    """Row by row as the stock kernel for TND walks them, each over the keys that it reads."""
    output, op = batch.blank_output(), batch.op
    for request in order:
        q, k = batch.lengths(request * op.kv_heads)
        row_heads = int(dealer.row_heads(q))
        for start, head, member in product(
            range(0, q, ROW_QUERIES), range(op.kv_heads), range(0, op.group, row_heads)
        ):
            tokens = np.arange(start, min(start + ROW_QUERIES, q))[:, None]
            merged = (tokens * op.group + np.arange(op.group)[member : member + row_heads]).ravel()
            (first, count), own = dealer.key_span(start, q, k), request * op.kv_heads + head
            part = batch.attend(own, merged, first + np.arange(count))
            output[batch.queries(own, merged)] = part.result
    return output


def _merged(parts: Sequence[_Part], rows: Integers) -> Array:
    whole, *others = (_Part(p.largest[rows], p.total[rows], p.output[rows]) for p in parts)
    for other in others:
        whole = whole.joined(other)
    return whole.result


def _zero_empty_rows(batch: Batch, tiles: TileParams, output: Array) -> None:
    """Rows that own no block are zeroed before the cores start."""
    grid, heads = describe_grid(batch.shape.problem, tiles), batch.op.kv_heads
    for empty in (each for each in grid if each.hi == each.lo):
        merged = empty.first_row * tiles.m_base_size + np.arange(empty.rows * empty.height)
        for head in range(empty.request * heads, (empty.request + 1) * heads):
            output[batch.queries(head, merged)] = 0


def backward_untiled(batch: Batch) -> list[Array]:
    sums = [np.zeros(tensor.shape) for tensor in batch.inputs[:3]]
    for head, merged, keys in batch.whole_rows():
        batch.add_gradients(head, merged, keys, sums)
    return sums


def backward_tiled(batch: Batch, tiles: TileParams, ends: Sequence[EndPoint]) -> list[Array]:
    """Every block adds into sums that start at zero, so cut rows need no merge."""
    sums = [np.zeros(tensor.shape) for tensor in batch.inputs[:3]]
    for _, head, _, merged, blocks in batch.walk(tiles, ends):
        for keys in blocks:
            batch.add_gradients(head, merged, keys, sums)
    return sums
