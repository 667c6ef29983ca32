"""check_triton and its command, on the vendor's compiler. `make soak` takes all the verdicts."""

import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilefwk
from support import triton_kernels as kernels
from support.cli import only_line, run
from support.reference import ROOT
from support.triton_kernels import RELEASE, best, by_rows, tl, torch, triton, tuned
from support.verdicts import as_recorded, kernels_text, module_of, recorded, verdict_of
from tilefwk.integrations.triton import compiler
from tilefwk.integrations.triton.blocks import largest_fit
from tilefwk.integrations.triton.dataflow import dataflow_of

SIGNATURE = {"x": "*fp16", "out": "*fp16", "cols": "i32"}


def check_recorded_verdicts(tmp_path):
    module, vectors = module_of(kernels_text(), tmp_path / "recorded.py"), recorded()
    sorts = {}
    for case in vectors["cases"]:
        result = case["results"]["1.2.0"]
        sorts[result.get("buffer"), bool(result.get("dropped")), case["multibuffer"]] = case
    assert len(sorts) >= 8
    for case in vectors["cases"] if os.environ.get("TILEFWK_SOAK") else sorts.values():
        kernel, options = getattr(module, case["kernel"]), {"multibuffer": case["multibuffer"]}
        verdict = verdict_of(kernel, case["dtype"], case["blocks"], vectors["soc"], **options)
        wanted = {key: value for key, value in case["results"]["1.2.0"].items() if key != "copies"}
        assert as_recorded(verdict) == wanted, case


if RELEASE == "3.2":  # they were recorded with ascendnpu-ir 1.2.0, and 3.6 brings its own compiler
    test_verdicts_are_the_recorded_ones = check_recorded_verdicts


def test_a_verdict_is_kept_for_its_compiler_and_an_error_is_not(monkeypatch):
    def check(timeout):
        return tilefwk.check_triton(
            kernels.rms_norm, SIGNATURE, {"BLOCK": 512}, "950", timeout=timeout
        )

    assert (check(0.01).verdict, check(0.01).message) == ("error", "timed out after 0.01 s")
    fit = check(600)
    packages = {"3.2": "ascendnpu-ir 1.2.0, triton-ascend 3.2.0", "3.6": "triton-ascend 3.6"}
    assert (fit.verdict, fit.compiler.startswith(packages[RELEASE])) == ("fits", True)
    assert check(0.01) == fit
    monkeypatch.setattr(compiler, "compiler_version", lambda: "ascendnpu-ir 9")
    assert check(0.01).verdict == "error"


LIMIT = tl.constexpr(64)


@getattr(triton, "constexpr_function", triton.jit)  # 3.2.0 has none
def last_place():
    return LIMIT


@triton.jit
def bounded(x, DTYPE: tl.constexpr, BLOCK: tl.constexpr = 128):
    tl.static_assert(BLOCK <= LIMIT, "past the limit")
    x += last_place()
    tl.store(x + tl.arange(0, BLOCK), kernels.inverse_rms(tl.full([8], 1, DTYPE), 8))


def test_constants_callees_and_errors_reach_the_compiler():
    kernel = bounded, {"x": "*fp32"}
    error = tilefwk.check_triton(*kernel, {"DTYPE": tl.float32}, "A2", timeout=600)
    assert (error.verdict, "past the limit" in error.message) == ("error", True)
    fit = tilefwk.check_triton(*kernel, {"DTYPE": tl.float32, "BLOCK": 64}, "A2", timeout=600)
    assert (fit.verdict, dataflow_of(bounded).written) == ("fits", {"x"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"constants": {}}, "also takes BLOCK"),
        ({"constants": {"BLOK": 8}}, "did you mean BLOCK"),
        ({"multibufer": True}, "did you mean multibuffer"),
        ({"kernel": print}, "give a @triton.jit one"),
        ({"soc": "H100"}, "unknown chip"),
    ],
)
def test_slips_are_named(change, message):
    right = {"kernel": kernels.double, "signature": SIGNATURE, "constants": {"BLOCK": 8}}
    with pytest.raises(tilefwk.InputError, match=message):
        tilefwk.check_triton(**right | {"soc": "A2"} | change)


def test_without_the_compiler_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(compiler, "_installed_compiler", lambda: None)
    with pytest.raises(tilefwk.TilefwkError, match=r"`pip install ascendnpu-ir\S+`$"):
        tilefwk.check_triton(kernels.double, SIGNATURE, {"BLOCK": 8}, "A2")
    monkeypatch.setattr(compiler, "fork_version", lambda: "")
    with pytest.raises(tilefwk.TilefwkError, match="`pip install triton-ascend`"):
        tilefwk.check_triton(kernels.double, SIGNATURE, {"BLOCK": 8}, "A2")


def test_under_the_interpreter_an_overflow_is_out_though_first(monkeypatch):
    for mode in ("lookup", "tune"):
        monkeypatch.setenv("TILEFWK_AUTOTUNE", mode)
        by_rows(tuner := tuned(kernels.double, 2**17, 256, soc="910B2"))
        assert (best(tuner), set(tuner.timer.launched)) == (256, {256})


@given(
    st.integers(4, 400),
    st.sampled_from([0, 2000]),
    st.sampled_from([1, 1.3, 1.6, 2]),
    st.integers(2, 50),
)
def test_the_search_ends_near_the_limit_in_few_compilations(per_unit, fixed, doubled, excess):
    def verdict_at(size):
        asked.append(size)
        if (single := fixed + per_unit * size) > 196_608:
            return compiler.CompilerVerdict("overflow", "", "ub", single, 196_608)
        dropped = ["enable-auto-multi-buffer"] * (size > limit)
        return compiler.CompilerVerdict("fits", "", dropped=dropped)

    limit, asked = int((196_608 - fixed) / per_unit / doubled), []
    found = largest_fit(verdict_at, excess * limit, verdict_at(excess * limit))
    assert 0.85 * limit <= found <= limit
    if doubled in (1, 2):  # between them it has to bisect
        assert len(asked) - 1 <= 2 * doubled
    assert len(asked) - 1 <= 4 + bool(fixed)  # the first jump cannot know the fixed part


@triton.jit
def looped_add(x, y, n, BLOCK: tl.constexpr):
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


def test_the_forks_hint_generates_configs_that_the_compiler_accepts():
    hint = {"3.2": "enable_ascend_autotune", "3.6": "auto_gen_config"}[RELEASE]
    options = {"hints": {hint: True}, "soc": "910B2", "do_bench": lambda *_, **__: [1.0]}
    tuner = tilefwk.autotune(kernels.blocks(8192), ["n"], **options)(looped_add)
    x, y = torch.ones(30_000), torch.arange(30_000.0)
    tuner[(1,)](x, y, 30_000)
    timed = [each.kwargs for each, times in tuner.configs_timings.items() if times[0] == 1]
    assert (x.equal(y + 1), len(timed)) == (True, len(tuner.configs_timings))
    *double, single = [each["BLOCK"] for each in timed]
    assert (timed[-1].get("multibuffer"), 24_000 < single <= 24_576) == (False, True)
    assert (double[:3], 11_000 < max(double) <= 12_288, min(double)) == (
        [8192, 4096, 2048],
        True,
        640,
    )


SCRIPT = """
import sys, torch, torch_npu, triton, triton.language as tl
import triton.language.extra.cann.extension
from support.triton_kernels import blocks, double

@triton.jit
def count(total, BLOCK: tl.constexpr):
    tl.atomic_add(total, 1.0)

@triton.jit
def looped_add(x, y, n, BLOCK: tl.constexpr):
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)

driver = triton.runtime.driver.active
cores = driver.utils.get_device_properties(torch.npu.current_device())["num_vectorcore"]
print(cores)
x = torch.empty(4096, 512, device="meta")
for sizes in [(2**17, 512), map(int, sys.argv[1:])]:
    triton.autotune(blocks(*sizes), ["cols"])(double)[(cores,)](x, x, 512)
y = torch.ones(8, device=torch.device("npu", 0)).to("npu:0")
assert y.device.type == "npu" and y.is_npu
for programs in (1, 2**16, 2):
    count[(programs,)](torch.zeros(1, device=y.device), 1)
looped_add[(1,)](y, torch.ones(8).npu(), 8, BLOCK=14_000)
torch.npu.synchronize()
"""


def test_the_command_judges_every_launch_of_an_ascend_script(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT / "tests")]
    options = {"env": {"PYTHONPATH": os.pathsep.join(paths)}, "code": 1}
    done = run("check-triton", script, "--soc", "910B4", "--json", "--", 2**17, **options)
    first, second, counted, looped = json.loads(done.stdout)["kernels"]
    assert [each["verdict"] for each in first["configs"]] == ["overflow", "fits"]
    assert (first["fits"], second["fits"], second["configs"][0]["buffer"]) == (True, False, "ub")
    assert done.stderr.startswith("40\n")
    error = only_line(done.stderr[3:])
    assert "no config fits: double cols=512" in error
    assert "a launch does not fit: count, looped_add" in error
    (grid,), (fragile,) = counted["configs"], looped["configs"]
    assert (grid["verdict"], grid["programs"], grid["most_programs"]) == ("fits", 65_536, 65_535)
    assert (fragile["verdict"], fragile["passes"]) == ("fits", False)
    assert 11_000 < fragile["advice"]["size"] <= 12_288
    (overflow,) = second["configs"]
    advice, room = overflow["advice"], overflow["available_bytes"] / overflow["required_bytes"]
    assert (advice["block"], advice["compilations"] <= 3) == ("BLOCK", True)
    buffers = 1 if RELEASE == "3.2" else 2  # 3.6 puts every kernel in a loop over its programs
    assert advice["size"] == pytest.approx(2**17 * room / buffers, rel=0.05)


TESTS = """
import pytest, torch, triton, triton.language as tl

@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)

library = torch.library.Library("mine", "DEF")
library.define("fill(Tensor(a!) out) -> ()")
library.impl("fill", lambda out: fill[(1,)](out, 8), "PrivateUse1")

@pytest.mark.skipif(not torch.npu.is_available(), reason="it needs an NPU")
@pytest.mark.parametrize("size", [8, 16])
def test_fill(size):
    out = torch.rand(size, device="npu", generator=torch.Generator("npu").manual_seed(0)) * 0
    torch.ops.mine.fill(out)
    assert out.sum() == 8

def test_operator():
    import torch_npu
    torch_npu.npu_rms_norm(torch.ones(8), torch.ones(8))
"""


def test_the_command_runs_pytest_files_and_names_those_that_reach_no_launch(tmp_path):
    (tmp_path / "test_kernels.py").write_text(TESTS)
    run_kernels = ["--run"] * (RELEASE == "3.6")
    options = {"cwd": tmp_path, "code": 1, "fresh": True}
    done = run("check-triton", ".", "--soc", "910B2", *run_kernels, **options)
    assert re.search(r"fill on Ascend910B2.*BLOCK=8 +fits.*Compiled: 1. Pass: 1", done.stdout, re.S)
    assert re.search(r"no launch was reached in \S+test_operator: .*needs an NPU", done.stderr)
    assert ("1 failed, 2 passed" if run_kernels else "3 failed") in done.stderr
