"""What one query token costs each stage, and what the whole call asks of HBM and L2."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from tilefwk.base.arithmetic import Numbers, ceil_div, maximum
from tilefwk.base.hardware import Chip
from tilefwk.kinds.indexer.record import IndexerGradOp
from tilefwk.kinds.indexer.rows import KEY_TILE, RowSums
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import hbm_us, l2_hit_share, l2_us, least_memory_us
from tilefwk.sim.pipeline import Stage

VECTORS_PER_CORE = 2
RESIDENT_TOPK = 2048  # above this, dS does not stay in L1 between its two products


class Work(NamedTuple):
    """The mean row of a stretch of rows; numbers, or arrays with one for each stretch."""

    busy: Numbers  # the share of rows that select any key
    keys: Numbers
    tiles: Numbers


def token_stages(constants: Constants) -> tuple[Stage, ...]:
    """A step gathers token t, takes t - 1 through the middle stages, and scatters t - 2."""
    sync = constants["sync_cycles"]
    return (
        Stage("gather", "AIV", buffers=4, held_for=3),
        # The cube starts on a token's scores only after the gradients of the one before.
        Stage("scores", "AIC", buffers=1, held_for=2, lag=1, handoff_cycles=sync),
        Stage("softmax, dw, dS", "AIV", lag=1, handoff_cycles=sync),
        Stage("dK, dq", "AIC", lag=1, handoff_cycles=sync),
        Stage("scatter", "AIV", lag=2, handoff_cycles=sync),
    )


def hidden_cycles(
    constants: Constants, cycles: list[Numbers], period: Numbers, steps: Numbers
) -> Numbers:
    """How much of the pipeline's fill and drain a core with several tokens does not wait for.

    The second gather hides the first scores, and the last scatter but one the last gradients.
    But the first and last trips to the cube have only a gather or a scatter to cover them, and
    with two tokens neither. All this helps only as far as the vector cores set the pace.
    """
    gather, scores, middle, gradients, scatter = cycles
    there_and_back = 2 * constants["sync_cycles"]
    hidden = np.minimum(gather, scores + there_and_back)
    hidden += np.minimum(scatter, gradients + there_and_back)
    away = scores + gradients + there_and_back  # from one token's middle stage to the next one's
    uncovered = np.maximum(away - gather, 0) + np.maximum(away - scatter, 0)
    hidden -= np.where(steps > 2, uncovered, away)
    spare = period - middle - away
    return np.minimum(np.maximum(hidden, 0), (steps - 1) * spare)


def token_cycles(op: IndexerGradOp, chip: Chip, constants: Constants, row: Work) -> list[Numbers]:
    """The cycles of all stages but the scatter: the slowest pipe, plus the waits for data."""
    heads, dim, keys = op.q_heads, op.head_dim, row.keys
    wait = constants["latency_cycles"] * row.busy
    key_bytes, score_bytes, query_bytes = 2 * dim * keys, 4 * heads * keys, 2 * heads * dim
    load, store = chip.gm_to_ub_bytes_per_cycle, chip.ub_to_gm_bytes_per_cycle
    tile_macs = 16 * ceil_div(heads, 16) * KEY_TILE * 16 * ceil_div(dim, 16)
    product = row.tiles * (tile_macs / chip.fp16_macs_per_cycle + constants["cube_tile_cycles"])
    into_l0 = key_bytes / chip.l1_to_l0b_bytes_per_cycle

    copy = maximum(constants["copy_issue_cycles"], 2 * dim / min(load, store))
    gather = keys / VECTORS_PER_CORE * copy + 2 * wait  # the indices come first, then their keys
    scores = wait + _slowest(
        (query_bytes * row.busy + key_bytes) / chip.gm_to_l1_bytes_per_cycle,
        into_l0,
        product,
        score_bytes / chip.fixpipe_bytes_per_cycle,
    )
    # One vector core weighs the heads and takes the softmax; both then share dw and dS.
    element = constants["element_cycles"] * heads * keys
    softmax = _slowest(2 * element + constants["softmax_cycles"] * keys, score_bytes / load)
    shared = _slowest(6 * element, score_bytes / load) / VECTORS_PER_CORE
    idle_bytes = (query_bytes + 4 * heads) * (1 - row.busy)  # a row without keys is zeroed
    middle = softmax + shared + 2 * wait + (4 * op.topk + idle_bytes) / store
    gradients = wait + _slowest(
        (_ds_reads(op) * score_bytes / 2 + key_bytes) / chip.gm_to_l1_bytes_per_cycle,
        into_l0,
        2 * product,
        (2 * key_bytes + query_bytes * row.busy) / chip.fixpipe_bytes_per_cycle,
    )
    return [gather, scores, middle, gradients]


def scatter_cycles(op: IndexerGradOp, chip: Chip, constants: Constants, keys: Numbers) -> Numbers:
    """One vector core adds `keys` fp32 rows of dK into the accumulator, a copy each."""
    rate = min(chip.gm_to_ub_bytes_per_cycle, chip.ub_to_gm_bytes_per_cycle)
    return keys * maximum(constants["copy_issue_cycles"], 4 * op.head_dim / rate)


def _slowest(*pipes: Numbers) -> Numbers:
    return reduce(np.maximum, pipes)


def _ds_reads(op: IndexerGradOp) -> int:
    return 1 + (op.topk > RESIDENT_TOPK)


def _row_bytes(op: IndexerGradOp) -> tuple[int, int]:
    """A row's q and w; and its dq, dw and softmax output."""
    query_bytes = op.q_heads * (2 * op.head_dim + 4)
    return query_bytes, query_bytes + 4 * op.topk


def _tensor_bytes(op: IndexerGradOp, sums: RowSums) -> tuple[int, int]:
    """What any tiling must read (q, w, indices, targets) and write, keys and dk aside."""
    read, written = _row_bytes(op)
    return read * int(sums.busy[-1]) + 8 * int(sums.keys[-1]), written * sums.row_count


def token_memory_us(op: IndexerGradOp, chip: Chip, constants: Constants, sums: RowSums) -> Numbers:
    """Tensors pass through HBM once. Workspace is read back at once, so L2 serves it."""
    keys, dim = int(sums.keys[-1]), op.head_dim
    once = sum(_tensor_bytes(op, sums)) + 2 * dim * min(op.key_rows, keys)
    cached = float(l2_hit_share(chip, once)) if op.l2 == "warm" else 0.0
    # Gathers and scatters land anywhere in a request's keys and accumulator, 6 bytes an element.
    at_once = sorted(op.each(op.kv_lens))[-chip.cube_cores :]  # each core is in one request
    scattered, spread = 6 * dim * keys, 6 * dim * sum(at_once)
    missed = scattered * max(0.0, 1 - chip.l2_bytes / max(spread, 1))
    workspace = keys * (14 * dim + (14 + 2 * _ds_reads(op)) * op.q_heads + 20)
    return memory_us(chip, constants, once * (1 - cached) + missed, once + scattered + workspace)


def memory_us(chip: Chip, constants: Constants, hbm_bytes: float, all_bytes: float) -> Numbers:
    from_hbm_us = hbm_us(chip, hbm_bytes, constants["hbm_efficiency"])
    return from_hbm_us + l2_us(chip, all_bytes - hbm_bytes)


def zeroed_bytes(op: IndexerGradOp, rows: Numbers) -> Numbers:
    """The outputs of rows that select no key."""
    return rows * _row_bytes(op)[1]


def roofline_us(op: IndexerGradOp, chip: Chip, sums: RowSums) -> float:
    elements = op.q_heads * int(sums.keys[-1])
    cube_cycles = 3 * elements * op.head_dim / (chip.fp16_macs_per_cycle * chip.cube_cores)
    vector_cycles = 8 * elements * 4 / (chip.vector_bytes_per_cycle * chip.vector_cores)
    read, written = _tensor_bytes(op, sums)
    moved_us = least_memory_us(chip, read + max(0, written - chip.l2_bytes), op.l2 == "warm")
    return max(cube_cycles / chip.clock_mhz, vector_cycles / chip.clock_mhz, moved_us)
