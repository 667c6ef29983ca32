"""The drop-in under Triton's interpreter. test_versions.py runs this under each Triton."""

import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilefwk
from support import triton_kernels as kernels
from support.triton_kernels import Timer, best, blocks, by_rows, stored_count, torch, triton, tuned
from support.verdicts import module_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_norm_tunes_once(dtype):
    first, second = (tuned(kernels.rms_norm, 256, 512, 1024) for _ in range(2))
    for tuner in (first, second):
        x, out = by_rows(tuner, dtype=dtype)
        torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (200,), eps=1e-6))
        assert best(tuner) == 1024
    assert set(first.timer.timed) == {256, 512, 1024}
    assert (second.timer.timed, second.timer.launched) == ([], [1024])
    assert isinstance(first, triton.runtime.Autotuner)


def test_a_softmax_and_a_matmul_tune_with_no_timer_of_the_users():
    softmax = tilefwk.autotune(blocks(16, 32), ["cols"])(kernels.softmax)
    x, out = by_rows(softmax, 12)
    torch.testing.assert_close(out, x.softmax(1))
    configs = [
        triton.Config({"BLOCK": b, "DEPTH": d}, num_warps=8) for b, d in [(32, 16), (64, 64)]
    ]
    matmul = tilefwk.autotune(configs, ["size"])(kernels.matmul)
    a, b, out = torch.randn(3, 64, 64).half()
    matmul[lambda meta: (64 // meta["BLOCK"],) * 2](a, b, out, size=64)
    torch.testing.assert_close(out.float(), a.float() @ b.float(), atol=2e-2, rtol=2e-3)
    assert all(times[0] < float("inf") for times in matmul.configs_timings.values())
    assert stored_count() == 2


@pytest.mark.parametrize("options", [{}, {"restore_value": ["x"], "reset_to_zero": ["total"]}])
@pytest.mark.parametrize("is_inside", [True, False])
def test_an_update_in_place_is_made_once(options, is_inside):
    even = triton.heuristics({"EVEN": lambda given: given["n"] % given.get("BLOCK", 64) == 0})
    inner = even(kernels.update) if is_inside else kernels.update
    tuner = tuned(inner, 32, 64, key=["n"], **options)
    x, total = torch.arange(100.0), torch.tensor([5.0])
    (tuner if is_inside else even(tuner))[lambda meta: (-(-100 // meta["BLOCK"]),)](x, total, 100)
    assert (best(tuner), total.item()) == (64, 5055)
    assert x.equal(torch.arange(1.0, 101))


def test_the_users_hooks_surround_each_run():
    calls = []
    hooks = {
        "pre_hook": lambda given, reset_only=False: calls.append("reset" if reset_only else "pre"),
        "post_hook": lambda given, exception: calls.append("failed" if exception else "post"),
    }
    tuner = tuned(kernels.double, 4096, 256, 512, **hooks)
    by_rows(tuner)
    runs = len(tuner.timer.launched) - 2
    assert calls == ["pre", "failed", *["pre", "post"] * runs, "reset"]


def test_only_what_pruning_keeps_is_run():
    pruning = {
        "early_config_prune": lambda configs, given, **_: [
            each for each in configs if each.kwargs["BLOCK"] >= given["cols"]
        ],
        "perf_model": lambda BLOCK, **_: BLOCK,
        "top_k": 2,
    }
    tuner = tuned(kernels.double, 64, 1024, 512, 256, prune_configs_by=pruning)
    by_rows(tuner)
    assert (set(tuner.timer.launched), best(tuner)) == ({256, 512}, 512)


def test_configs_are_timed_in_the_order_of_the_rule():
    tuner = tuned(kernels.update, 2, 64, 256, 128, key=["n"], timer=Timer(lambda block: 1))
    tuner[lambda meta: (-(-100 // meta["BLOCK"]),)](torch.arange(100.0), torch.zeros(1), 100)
    assert tuner.timer.timed[:4] == [256, 128, 64, 2]
    assert best(tuner) == 2  # the first wins a tie


def test_a_longer_list_pays_for_the_new_configs():
    by_rows(tuned(kernels.double, 4096, 256, 128, 1024))
    slower = tuned(kernels.double, 4096, 256, 128, 1024, 512)
    by_rows(slower)
    assert (set(slower.timer.timed), best(slower)) == ({512}, 1024)
    assert not {4096, 128} & set(slower.timer.launched)
    faster = tuned(kernels.double, 4096, 256, 128, 1024, 512, 2048)
    by_rows(faster)
    assert (set(faster.timer.timed), best(faster)) == ({2048, 256}, 2048)  # in turns with the first


def test_chip_version_toolchain_dtype_and_key_each_tune_again(monkeypatch):
    def tunes(cols=200, dtype=torch.float32, **options):
        by_rows(tuner := tuned(kernels.double, 256, 512, **options), cols, dtype)
        return bool(tuner.timer.timed)

    monkeypatch.setattr("tilefwk.integrations.triton.problem.compiler_version", lambda: None)
    assert [tunes(), tunes(), tunes(201), tunes(dtype=torch.float16)] == [True, False, True, True]
    assert [tunes(soc="910B2"), tunes(soc="910B4"), tunes(soc="a2")] == [True, True, False]
    monkeypatch.setattr(triton, "__version__", "9.9")
    assert tunes()
    monkeypatch.setenv("TILEFWK_TOOLCHAIN", "cann-9")
    assert tunes()


SOURCE = """import triton
import triton.language as tl
import helpers
FACTOR = tl.constexpr(2)
{padding}
@triton.jit
def scaled(x, out, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < cols
    tl.store(out + at, helpers.shifted(tl.load(x + at, mask=inside)) * FACTOR, mask=inside)
"""
HELPERS = """import triton
import triton.language as tl
@triton.jit
def shifted(values):
    return values + 1
"""


def test_an_edit_tunes_again_and_a_move_does_not(tmp_path, monkeypatch):
    def tunes(old="", new="", padding=""):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        helpers = module_of(padding + HELPERS.replace(old, new), folder / "helpers.py")
        monkeypatch.setitem(sys.modules, "helpers", helpers)
        module = module_of(SOURCE.format(padding=padding).replace(old, new), folder / "kernel.py")
        by_rows(tuner := tuned(module.scaled, 256, 512))
        return bool(tuner.timer.timed)

    assert [tunes(), tunes(padding="\n# A remark.\n\n")] == [True, False]
    assert all(tunes(*edit) for edit in [("+ 1", "+ 2"), ("(2)", "(3)"), ("* FACTOR", "+ FACTOR")])


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
def test_a_short_block_never_wins(stale, dtype, caplog):
    """Also where the caller's buffer still holds the right result of an earlier launch."""
    tuner = tuned(kernels.double, 256, 128, 512, timer=Timer(lambda block: block))
    x = torch.arange(1, 401).reshape(2, 200).to(dtype)
    out = 2 * x if stale else torch.zeros_like(x)
    tuner[(2,)](x, out, 200)
    assert (best(tuner), 128 in tuner.timer.timed) == (256, False)
    assert out.equal(2 * x)
    assert "BLOCK=128" in caplog.text


@settings(max_examples=5)
@given(st.integers(2, 250), st.permutations([8, 32, 64, 128, 512]))
def test_whatever_is_served_is_right(cols, sizes):
    tuner = tuned(kernels.rms_norm, 256, *sizes, timer=Timer(lambda block: block))
    x, out = by_rows(tuner, cols)
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (cols,), eps=1e-6))
    assert best(tuner) == min(size for size in [256, *sizes] if size >= cols)


def test_a_first_config_that_is_short_is_never_served(monkeypatch):
    for mode in ("lookup", "tune", "lookup"):
        monkeypatch.setenv("TILEFWK_AUTOTUNE", mode)
        tuner = tuned(kernels.double, 4096, 128, 64, 256, 512, timer=Timer(float))
        x, out = by_rows(tuner)
        assert (best(tuner), out.equal(2 * x)) == (256, True)


def test_a_check_replaces_the_rule_and_judges_the_stored_winner_too():
    def tuner_under(cols):
        def check(given):
            return torch.equal(given["out"][:, :cols], 2 * given["x"][:, :cols])

        timer = Timer(lambda block: block)
        by_rows(tuner := tuned(kernels.double, 64, 128, 256, 512, check=check, timer=timer))
        return tuner

    assert best(tuner_under(100)) == 128
    assert tuner_under(100).timer.timed == []
    assert best(tuner_under(200)) == 256
    with pytest.raises(tilefwk.TilefwkError, match="the check returned False"):
        by_rows(tuned(kernels.double, 256, check=lambda given: False))


def test_when_all_are_out_the_error_says_why():
    tuner = tuned(kernels.double, 4096, 256, check=lambda given: False)
    with pytest.raises(tilefwk.TilefwkError) as error:
        by_rows(tuner)
    _, first, second = str(error.value).splitlines()
    assert ("too large" in first, "wrong result" in second) == (True, True)
    broken = tuned(kernels.double, 256, 512, timer=Timer(lambda block: 1 / 0))
    with pytest.raises(tilefwk.TilefwkError, match="ZeroDivisionError"):
        by_rows(broken)
    by_rows(mended := tuned(kernels.double, 256, 512))
    assert best(mended) == 512


def test_a_bucket_shares_one_winner_but_not_with_the_plain_key():
    tuner = tuned(kernels.double, 256, 512, buckets={"cols": triton.next_power_of_2})
    by_rows(tuner, 130)
    runs = len(tuner.timer.timed)
    x, out = by_rows(tuner, 256)
    assert (len(tuner.timer.timed), stored_count(), out.equal(2 * x)) == (runs, 1, True)
    by_rows(tuned(kernels.double, 256, 512), 256)
    assert stored_count() == 2


def test_an_empty_batch_proves_nothing_and_stores_no_winner():
    tuner, empty = tuned(kernels.double, 256, 128, timer=Timer(float)), torch.zeros(0, 200)
    for _ in range(2):
        tuner[(0,)](empty, empty, 200)
    assert (tuner.timer.launched, stored_count()) == ([256, 128, 256, 256], 0)
    x, out = by_rows(tuner)
    assert (best(tuner), out.equal(2 * x), stored_count()) == (256, True, 1)
    assert list(tuner.cache.values()) == [tuner.best_config]


def test_one_config_is_never_timed():
    by_rows(tuner := tuned(kernels.double, 256))
    assert (tuner.timer.timed, best(tuner), stored_count()) == ([], 256, 0)


def test_threads_that_miss_at_once_tune_once():
    tuner, alone = tuned(kernels.double, 256, 512), tuned(kernels.double, 256, 512)
    threads = [threading.Thread(target=by_rows, args=[tuner]) for _ in range(3)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    by_rows(alone, 201)
    assert len(tuner.timer.timed) == len(alone.timer.timed)


def test_a_store_that_cannot_be_used_costs_only_the_sharing(home, caplog):
    home.mkdir()
    (home / "tilefwk.db").write_text("not a database" * 100)
    x, out = by_rows(tuner := tuned(kernels.double, 256, 512))
    assert (best(tuner), out.equal(2 * x)) == (512, True)
    assert "for this process alone" in caplog.text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bucket": {}}, TypeError, "did you mean buckets"),
        ({"buckets": {"col": abs}}, tilefwk.InputError, "did you mean cols"),
        ({"buckets": ["cols"]}, tilefwk.InputError, "map names to functions"),
        ({"soc": "910Z"}, tilefwk.InputError, "soc: unknown chip"),
        ({"check": "yes"}, tilefwk.InputError, "not a function"),
    ],
)
def test_slips_are_named_at_the_decorator(options, error, message):
    with pytest.raises(error, match=message):
        tuned(kernels.double, 256, 512, **options)


def test_every_versions_arguments_are_taken_and_a_conflict_is_refused():
    options = {"hints": None, "auto_profile_dir": None, "cache_results": True}
    with pytest.warns(DeprecationWarning, match="warmup"):
        tuner = tilefwk.autotune(blocks(256, 512), ["cols"], warmup=1, rep=2, **options)
        tuner = tuner(kernels.double)
    x, out = by_rows(tuner)
    assert out.equal(2 * x)
    with pytest.raises(ValueError, match="Conflicting meta-parameters: BLOCK"):
        tuner[(2,)](x, out, 200, BLOCK=256)
