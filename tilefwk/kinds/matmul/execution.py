"""A matmul in NumPy: whole, and task by task as a tiling struct says."""

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from tilefwk.kinds.matmul.problem import stacks_rows
from tilefwk.kinds.matmul.record import MatmulOp
from tilefwk.kinds.matmul.tiling_data import TilingData
from tilefwk.kinds.protocols import Array


class _Group(NamedTuple):
    a: Array  # rows x k
    b: Array  # k x n
    scale: Array
    bias: Array
    output: Array  # a view to write into


def whole_product(op: MatmulOp, inputs: Sequence[Array]) -> Array:
    a, b, scale, bias = _operands(op, inputs)
    if not op.group_tokens:
        return np.asarray(a @ b * scale + bias)
    pieces = np.split(a, np.cumsum(op.group_tokens)[:-1])
    return np.concatenate([rows @ b[e] * scale[e] + bias[e] for e, rows in enumerate(pieces)])


def tiled_product(
    op: MatmulOp, data: TilingData, tokens: Sequence[int], inputs: Sequence[Array]
) -> Array:
    """`tokens` is the struct's table of rows per expert; empty unless the op is grouped."""
    output = np.full(op.output.shape, np.nan)
    groups = list(islice(_groups(op, tokens, inputs, output), data.groupNum))
    tasks = list(_tasks(data, groups))
    for core in range(data.usedCoreNum):
        for group, rows, columns, start in tasks[core :: data.usedCoreNum]:
            block = group.output[rows, columns]
            sums = np.zeros(block.shape)
            end = min(start + data.singleCoreK, data.K)
            for at in range(start, end, data.baseK):
                depth = slice(at, min(at + data.baseK, end))
                sums += group.a[rows, depth] @ group.b[depth, columns]
            # Adding to what is there merges the slices of K, and shows a block done twice.
            sums = sums * group.scale[columns] + (start == 0) * group.bias[columns]
            block[...] = np.where(np.isnan(block), 0.0, block) + sums
    return output


def _tasks(
    data: TilingData, groups: Sequence[_Group]
) -> Iterator[tuple[_Group, slice, slice, int]]:
    """Group by group and band by band; in a band, down each column of blocks."""
    for group, band, column, row in product(
        groups, range(data.l2MTileCnt), range(data.l2NTileBlock), range(data.l2MTileBlock)
    ):
        top, left = (band * data.l2MTileBlock + row) * data.singleCoreM, column * data.singleCoreN
        bottom, right = min(top + data.baseM, data.M, len(group.a)), min(left + data.baseN, data.N)
        if top < bottom:
            for start in range(0, max(data.K, 1), data.singleCoreK):
                yield group, slice(top, bottom), slice(left, right), start


def _groups(
    op: MatmulOp, tokens: Sequence[int], inputs: Sequence[Array], output: Array
) -> Iterator[_Group]:
    a, b, scale, bias = _operands(op, inputs)
    if tokens:
        for expert, (end, count) in enumerate(zip(np.cumsum(tokens), tokens, strict=True)):
            rows = slice(end - count, end)
            if count:
                yield _Group(a[rows], b[expert], scale[expert], bias[expert], output[rows])
    elif op.batch == 1 or stacks_rows(op):
        height = op.batch * op.m
        yield _Group(a.reshape(height, op.k), b, scale, bias, output.reshape(height, op.n))
    else:
        for item in range(op.batch):
            own_a, own_b = a if op.shared == "a" else a[item], b if op.shared == "b" else b[item]
            yield _Group(own_a, own_b, scale, bias, output[item])


def _operands(op: MatmulOp, inputs: Sequence[Array]) -> tuple[Array, Array, Array, Array]:
    """A and B with their transposes undone, the scale and the bias."""
    a, b, *columns = inputs
    shape = (len(op.group_tokens), op.n) if op.group_tokens else (op.n,)
    scale = columns[0] if op.scaled else np.broadcast_to(1.0, shape)
    bias = columns[-1] if op.bias else np.broadcast_to(0.0, shape)
    return (
        a.swapaxes(-1, -2) if op.trans_a else a,
        b.swapaxes(-1, -2) if op.trans_b else b,
        scale,
        bias,
    )
