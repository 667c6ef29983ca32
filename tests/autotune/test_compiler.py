"""check_triton and its command, on the vendor's compiler. `make soak` takes all the verdicts."""

import json
import os

import pytest

import tilefwk
from support import triton_kernels as kernels
from support.cli import only_line, run
from support.reference import ROOT
from support.triton_kernels import best, by_rows, tl, triton, tuned
from support.verdicts import as_recorded, kernels_text, module_of, recorded, verdict_of
from tilefwk.integrations.triton import compiler

SIGNATURE = {"x": "*fp16", "out": "*fp16", "cols": "i32"}


def test_verdicts_are_the_recorded_ones(tmp_path):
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


def test_a_verdict_is_kept_for_its_compiler_and_an_error_is_not(monkeypatch):
    def check(timeout):
        return tilefwk.check_triton(
            kernels.rms_norm, SIGNATURE, {"BLOCK": 512}, "950", timeout=timeout
        )

    assert (check(0.01).verdict, check(0.01).message) == ("error", "timed out after 0.01 s")
    fit = check(600)
    assert (fit.verdict, "ascendnpu-ir 1.2.0" in fit.compiler) == ("fits", True)
    assert check(0.01) == fit
    monkeypatch.setattr(compiler, "compiler_version", lambda: "ascendnpu-ir 9")
    assert check(0.01).verdict == "error"


LIMIT = tl.constexpr(64)


@triton.jit
def bounded(x, DTYPE: tl.constexpr, BLOCK: tl.constexpr = 128):
    tl.static_assert(BLOCK <= LIMIT, "past the limit")
    tl.store(x + tl.arange(0, BLOCK), kernels.inverse_rms(tl.full([8], 1, DTYPE), 8))


def test_constants_callees_and_errors_reach_the_compiler():
    given = bounded, {"x": "*fp32"}
    error = tilefwk.check_triton(*given, {"DTYPE": tl.float32}, "A2", timeout=600)
    assert (error.verdict, "past the limit" in error.message) == ("error", True)
    fit = tilefwk.check_triton(*given, {"DTYPE": tl.float32, "BLOCK": 64}, "A2", timeout=600)
    assert fit.verdict == "fits"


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
    given = {"kernel": kernels.double, "signature": SIGNATURE, "constants": {"BLOCK": 8}}
    with pytest.raises(tilefwk.InputError, match=message):
        tilefwk.check_triton(**given | {"soc": "A2"} | change)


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


def test_the_command_fails_where_no_config_fits(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, triton\n"
        "from support.triton_kernels import blocks, double\n"
        "cores = triton.runtime.driver.active.utils.get_device_properties(0)['num_vectorcore']\n"
        "print(cores)\n"
        "x = torch.empty(4096, 512, device='meta')\n"
        "for sizes in [(2**17, 512), map(int, sys.argv[1:])]:\n"
        "    triton.autotune(blocks(*sizes), ['cols'])(double)[(cores,)](x, x, 512)\n"
    )
    options = {"env": {"PYTHONPATH": str(ROOT / "tests")}, "code": 1}
    done = run("check-triton", script, "--soc", "910B4", "--json", "--", 2**17, **options)
    first, second = json.loads(done.stdout)["kernels"]
    assert [each["verdict"] for each in first["configs"]] == ["overflow", "fits"]
    assert (first["fits"], second["fits"], second["configs"][0]["buffer"]) == (True, False, "ub")
    assert done.stderr.startswith("40\n")
    assert "no config fits: double cols=512" in only_line(done.stderr[3:])
