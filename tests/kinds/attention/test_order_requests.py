"""`order_requests`, judged by the benchmarks' own form of the published time model."""

import subprocess
import sys

import numpy as np
import pytest

from support.reference import ROOT
from support.template_contract import make_template
from tilefwk import InputError, order_requests

HEADS = {"q_heads": 28, "kv_heads": 4, "soc": "910B2"}
STACKED = [1500 if at % 6 else 24_000 for at in range(36)]


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import request_order

    return request_order


def swaps_in(order):
    """A cycle of n requests takes n - 1."""
    left, cycles = set(order), 0
    while left:
        at, cycles = left.pop(), cycles + 1
        while (at := order[at]) in left:
            left.remove(at)
    return len(order) - cycles


@pytest.mark.parametrize("has_prefill", [False, True])
@pytest.mark.parametrize("cores", [20, 24])
def test_no_order_is_slower_than_the_given_or_the_greedy_one(benchmark_module, cores, has_prefill):
    draw = np.random.default_rng(cores)
    for _ in range(40):
        sizes = cores, int(draw.choice([1, 2, 3, 4, 8, 32])), int(draw.integers(20, 70))
        batch, keys = benchmark_module.new_batch(draw, *sizes, has_prefill=has_prefill)
        bound_us = batch.time_us(keys) + 1e-6
        for most in (0, 1, 3, None):
            order = order_requests(**batch.arguments(keys.tolist()), max_swaps=most)
            assert sorted(order) == list(range(len(keys) + has_prefill))
            assert order[len(keys) :] == [len(keys)] * has_prefill
            assert most is None or swaps_in(order) <= most
            assert batch.time_us(keys[order[: len(keys)]]) <= bound_us
        if batch.kv_heads < cores:
            assert (
                batch.time_us(keys[order[: len(keys)]]) <= batch.time_us(batch.greedy(keys)) + 1e-6
            )


def test_swaps_get_past_equally_busy_cores():
    order = order_requests(STACKED, **HEADS, max_swaps=8)
    assert sorted(order.index(long) % 6 for long in range(0, 36, 6)) == list(range(6))


def test_a_stream_needs_few_swaps(benchmark_module):
    share, swaps = benchmark_module.stream(benchmark_module.Batch(24, 4, 32))
    assert share >= 0.95
    assert 0 < swaps < 0.2


def test_the_longest_requests_go_to_the_packed_paths_tail():
    lengths = [30_000, 28_000, 26_000, 24_000] + [1000 + at for at in range(24)]
    assert sorted(order_requests(lengths, **HEADS, sparse_mode=0)[24:]) == [0, 1, 2, 3]
    assert max(order_requests(lengths, **HEADS, sparse_mode=0, max_swaps=4)[24:]) == 3


def test_prefills_padding_and_other_query_lengths_keep_their_places():
    q_lens = [1] * 10 + [300] + [4] * 14 + [1] * 9 + [9, 1, 1]
    kv_lens = [*STACKED[:34], 9, 0, 1]
    order = order_requests(kv_lens, q_lens=q_lens, **HEADS)
    assert [q_lens[at] for at in order] == q_lens
    assert [order[at] for at in (10, 34, 35, 36)] == [10, 34, 35, 36]
    fields = {"kind": "attention", "layout": "TND", "head_dim": 128, "sparse_mode": 3}
    fields |= {"q_heads": 28, "kv_heads": 4, "page_size": 128}
    template = make_template(fields | {"q_lens": q_lens, "kv_lens": kv_lens})
    loads = [max(template.keys_per_core(each)) for each in (tuple(order), tuple(range(37)))]
    assert loads[0] < 0.7 * loads[1]


@pytest.mark.parametrize(
    ("kv_lens", "more"),
    [
        ([], {}),
        ([], {"q_lens": []}),
        ([500, 40_000, 700, 30_000], {}),  # the cut path
        ([3000] * 40, {}),
        (STACKED, {"sparse_mode": 4, "pre_token": 1024, "next_token": 0}),
        (STACKED, {"soc": "950PR"}),
        (STACKED, {"head_dim": 576, "kv_heads": 1}),
        (STACKED, {"dtype": "int8"}),
        (STACKED, {"layout": "BSND"}),
        (STACKED, {"page_size": 0}),
        (STACKED, {"q_lens": 17}),
    ],
)
def test_what_no_order_helps_is_left_alone(kv_lens, more):
    assert order_requests(kv_lens, **HEADS | more) == list(range(len(kv_lens)))


@pytest.mark.parametrize(
    ("kv_lens", "more", "place"),
    [
        ([5, -1], {}, r"kv_lens\[1\]"),
        ([5, 2**24 + 1], {}, r"kv_lens\[1\]"),
        ([5, 10**30], {}, r"kv_lens\[1\]"),
        ([5, 1.5], {}, r"kv_lens\[1\]"),
        (["5"], {}, r"kv_lens\[0\]"),
        ([[5], [6, 7]], {}, "kv_lens"),
        (None, {}, "kv_lens"),
        ([5] * 70_000, {}, "kv_lens"),
        ([5, 6], {"q_lens": [1]}, "q_lens"),
        ([5, 6], {"q_lens": -1}, "q_lens"),
        ([5] * 100, {"q_lens": 2**24}, "q_lens"),
        ([5], {"max_swaps": -1}, "max_swaps"),
        ([5], {"kv_heads": 5}, "kv_heads"),
        ([5], {"soc": "H100"}, "H100"),
        ([5], {"head_size": 64}, "head_size"),
        ([5], {"q_heads": [28]}, "one value"),
    ],
)
def test_bad_input_is_named(kv_lens, more, place):
    with pytest.raises(InputError, match=place):
        order_requests(kv_lens, **HEADS | more)


def test_another_process_finds_the_same_order_with_light_imports():
    code = (
        f"import sys, tilefwk; print(tilefwk.order_requests({STACKED}, **{HEADS}),"
        "{'numba', 'sqlalchemy', 'optuna'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    order = order_requests(np.array(STACKED, np.int32), **HEADS)
    assert done.stdout.strip() == f"{order} set()", done.stderr
    assert order != sorted(order)
