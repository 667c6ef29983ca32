import functools
import os
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilefwk
from support.devices import CUSTOM, SOC, workload_of
from tilefwk import InputError
from tilefwk.base.hardware import find_chip
from tilefwk.cache.fingerprint import fingerprint
from tilefwk.kinds.custom.record import Rule
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.keys import function_key
from tilefwk.workload import write_workload

LIMIT = 64


def hash_of(**changes):
    return function_key(tilefwk.make_op(**CUSTOM | changes), Target(find_chip(SOC))).hash


def default_of(**changes):
    return tilefwk.estimate(workload_of(CUSTOM | changes)).untimed[0].tiling


@given(st.integers(1, 999), st.integers(1, 999))
def test_formulas_mean_what_they_do_in_python(a, b):
    for text in (
        "a * b - a // b + a % b / 2 + -(a << 2 >> 1 & b | 1) ** 2",
        "1 < a <= b or not a in (2, 3) and b != 7",
        "max(a, b, 9) if a > b else min(a, abs(-b))",
    ):
        assert Rule.parse(text).value({"a": a, "b": b}) == eval(text)
    assert Rule.parse("round_up(a, b) == b * ceil_div(a, b) >= a").value({"a": a, "b": b})


@pytest.mark.parametrize(
    "text",
    [
        "block.real",
        "len(dtype)",
        "dtype[0]",
        "[x for x in dtype]",
        "(lambda: 1)()",
        "max(block, key=n)",
        "f'{n}'",
        "block =",
        "blok > 1",
        "9 ** 9 ** 9",
        "((n ** 20) ** 20) ** 20",
        "1 << n",
        "dtype * 9999999999",
        "-" * 499 + "n",
        "n + " * 200 + "n",
    ],
    ids=lambda text: text[:20],
)
def test_a_formula_that_is_not_bounded_arithmetic_is_refused(text):
    with pytest.raises(InputError):
        default_of(constraints=[text])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"command": "./bench"}, "never names what runs it"),
        ({"parameters": {}}, "parameters"),
        ({"parameters": {"block": []}}, "list of values"),
        ({"parameters": {"block": [float("nan")]}}, "finite"),
        ({"parameters": {"block": range(10**12)}}, "coarser step"),
        ({"parameters": {"a b": [1]}}, "cannot be a name"),
        ({"shape": {"block": 1}}, "a parameter too"),
        ({"default": {"block": 17}}, "not among the values"),
        ({"default": {"blok": 16}}, "did you mean block"),
        ({"buffers": {"l3": "block"}}, "unknown memory"),
        ({"buffers": {"ub": "-block"}}, "must give bytes"),
        ({"name": ""}, "op: this key is required"),
        ({"tiling": {"block": 17}}, "unknown choice"),
    ],
)
def test_a_mistake_is_named(changes, words):
    with pytest.raises(InputError, match=words):
        default_of(**changes)


def test_an_overflow_shows_the_bytes_of_each_buffer_and_a_tile_that_fits():
    buffers = {"ub": {"x": "block * 512", "y": "block * unroll * 256"}}
    with pytest.raises(InputError) as caught:
        default_of(buffers=buffers, default={"block": 512, "unroll": 1})
    assert "393,216 bytes of the chip's 196,608 (x 262,144, y 131,072)" in str(caught.value)
    assert "{'block': 256, 'unroll': 1}" in caught.value.fix


def test_an_empty_space_reports_counts_per_constraint_and_the_closest_miss():
    with pytest.raises(InputError) as caught:
        default_of(constraints={"wide": "block >= 256"}, buffers={"l0a": "block * unroll * 300"})
    assert "wide: 12, l0a: 9" in caught.value.problem
    assert "closest miss" in caught.value.fix


def test_a_partial_default_is_completed_legally_and_dividing_by_zero_is_illegal():
    changes = {"default": {"block": 32}, "constraints": ["block // (unroll - 2) > 0"]}
    assert default_of(**changes) == {"block": 32, "unroll": 4}


def test_every_field_of_the_problem_enters_the_hash_and_spelling_does_not(tmp_path):
    (tmp_path / "kernel.py").write_text("pass")
    changes = [
        {},
        {"op": "sort"},
        {"source": tmp_path / "kernel.py"},
        {"shape": {"n": 4096, "dtype": "bf16"}},
        {"parameters": {"block": [16], "unroll": [1]}},
        {"default": {}},
        {"constraints": []},
        {"buffers": {"l1": "block"}},
    ]
    assert len({hash_of(**each) for each in changes}) == len(changes)
    assert hash_of(constraints="(n%block)==0", op="scan", name="other", count=3) == hash_of()


def test_a_callable_is_hashed_by_its_code_and_by_what_it_reads(monkeypatch):
    def below(limit):
        return lambda point: point["block"] < limit

    def below_global(point):
        return point["block"] < LIMIT

    rules = [below(32), below(64), below_global, lambda point: point["block"] <= LIMIT]
    rules += [functools.partial(max, 1), functools.partial(max, 2)]
    hashes = {hash_of(constraints=[rule]) for rule in rules}
    assert len(hashes) == len(rules)
    assert hash_of(constraints=[below(32)]) in hashes
    monkeypatch.setitem(globals(), "LIMIT", 128)
    assert hash_of(constraints=[below_global]) not in hashes


def test_a_callable_has_one_hash_in_every_process():
    program = (
        "import math; from tilefwk.cache.fingerprint import fingerprint\n"
        "print(fingerprint(lambda p: p['x'] in {'a', 'b', 'c'} and all(math.isqrt(v) for v in p)))"
    )
    command = [sys.executable, "-c", program]
    seeded = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    assert len({subprocess.check_output(command, env=env) for env in seeded}) == 1


def test_a_callable_that_cannot_be_hashed_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be hashed"):
        fingerprint(lambda point: lock.locked())


def test_formulas_survive_a_file_and_callables_are_never_taken_as_holding(tmp_path):
    workload = workload_of(CUSTOM | {"buffers": {"ub": "block * 2"}})
    write_workload(workload, tmp_path / "own.yaml")
    assert tilefwk.load(tmp_path / "own.yaml").ops == workload.ops
    write_workload(workload_of(CUSTOM | {"constraints": [lambda _: False]}), tmp_path / "own.yaml")
    with pytest.raises(InputError, match="Python callables"):
        tilefwk.estimate(tilefwk.load(tmp_path / "own.yaml"))


def test_an_op_that_is_described_again_is_reused_only_if_nothing_differs(tmp_path):
    def make(**fields):
        return tilefwk.make_op(kind="custom", name="k", parameters={"block": range(1, 3)}, **fields)

    assert make(shape={"n": 1}) is make(shape={"n": 1})
    assert [repr(make(shape={"n": n}).shape["n"]) for n in (1, True, 1.0)] == ["1", "True", "1.0"]
    sources = set()
    for text in ("one", "two"):
        (tmp_path / "kernel.py").write_text(text)
        sources.add(make(source=tmp_path / "kernel.py").source)
    assert len(sources) == 2
