"""triton-ascend with a driver in place of the interpreter, and the fork's own tuner and timers."""

import sys
from types import SimpleNamespace

import pytest

import tilefwk
from support import triton_kernels as kernels
from support.triton_kernels import (
    RELEASE,
    Timer,
    best,
    blocks,
    by_rows,
    exit_code_in_child,
    torch,
    triton,
    tuned,
)
from tilefwk.base.hardware import find_chip
from tilefwk.integrations.triton import backend
from tilefwk.integrations.triton.stand_ins import StandInDriver
from tilefwk.storage.database import Database
from tilefwk.storage.inventory import Selection, list_entries
from tilefwk.tuning.device.device import Device


@pytest.fixture
def compiled(monkeypatch):
    """A kernel as a launch on a device has it, whose binary is the interpreter."""
    driver, kernel = StandInDriver(find_chip("910B3")), triton.JITFunction(kernels.double.fn)
    driver.get_current_device = lambda: 1
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))

    def run(x, out, cols, *, grid, warmup, BLOCK, **options):
        if RELEASE == "3.2":
            assert "num_buffers_warp_spec" in options
        else:  # as under the fork's own tuner
            from triton.backends.ascend.reuse.context import requires_exact_request

            assert options["block_batching_factor"] == 1
            kernel.exact.append(requires_exact_request())
        if BLOCK * out.element_size() > 2048 + 4096 * x.is_contiguous():
            output = "error: ub overflow, requires 2359296 bits while 1572864 bits available!"
            raise triton.compiler.errors.MLIRCompilationError("ConvertLinalgRToBinary", output)
        kernels.double[grid](x, out, cols, BLOCK=BLOCK)
        return SimpleNamespace(kernel=repr([BLOCK, options.get("unit_flag")]).encode())

    kernel.run, kernel.exact = run, []
    return kernel


def test_a_rank_holds_its_own_device_and_the_driver_names_the_chip(compiled, monkeypatch):
    held, hold = set(), Device.held
    monkeypatch.setattr(Device, "held", lambda self: held.add(self.machine_name) or hold(self))
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "94,95")
    by_rows(tuner := tuned(compiled, 2048, 256, 1024))
    assert (held, best(tuner)) == ({"95"}, 1024)
    if RELEASE != "3.2":  # no trial may be served another tile's binary
        assert (set(compiled.exact[:-1]), compiled.exact[-1]) == ({True}, False)
    with Database() as database:
        assert [row["soc"] for row in list_entries(database, Selection(), 9)] == ["Ascend910B3"]
    by_rows(interpreted := tuned(kernels.double, 2048, 256, 1024))
    assert interpreted.timer.timed
    with pytest.raises(tilefwk.TilefwkError, match="ub overflow: needs 294,912 bytes of 196,608"):
        by_rows(tuned(compiled, 2048, 8192))


def test_a_winner_that_overflows_for_an_argument_outside_the_key_gives_way(compiled, caplog):
    by_rows(tuner := tuned(compiled, 256, 1024))
    x, out = torch.randn(2, 400)[:, :200], torch.zeros(2, 200)
    tuner[(1,)](x, out, 200)
    assert (best(tuner), out[0].equal(2 * x[0])) == (256, True)
    assert "ub overflow" in caplog.text


def test_configs_of_one_program_are_timed_once(compiled):
    seen, timed = [], set()

    def timer(call, quantiles):
        call()
        timed.add(seen[-1])
        return [1.0]

    def note(given):
        seen.append((given["num_warps"], given.get("unit_flag"), given.get("sync_solver")))

    options = [{}, {"sync_solver": True}, {"unit_flag": True}]  # only the last changes the binary
    configs = [
        triton.Config({"BLOCK": 256} | each, num_warps=warps, pre_hook=note)
        for each in options
        for warps in (4, 8)
    ]
    by_rows(tilefwk.autotune(configs, ["cols"], do_bench=timer)(compiled))
    assert (timed, {each[0] for each in seen}) == ({(4, None, None), (4, True, None)}, {4})


@pytest.mark.parametrize(
    ("release", "plain", "profiled"),
    [("3.2.0", 20.0, None), ("3.2.2", 0.05, 20.0), ("3.2.2", 0.05, 0.02), ("3.6.0", None, 0.02)],
)
def test_the_profilers_times_are_stored_in_microseconds(
    release, plain, profiled, compiled, monkeypatch
):
    """3.2.0 answers in microseconds and 3.6 in milliseconds. Between them it may be either."""
    monkeypatch.setenv("TRITON_BENCH_METHOD", "npu")
    monkeypatch.setattr(backend, "fork_version", lambda: release)
    triton.runtime.driver.active.get_benchmarker = lambda: lambda call, quantiles: [plain] * 3
    testing = SimpleNamespace(do_bench_npu=lambda call, clear_l2_cache: profiled)
    monkeypatch.setitem(sys.modules, "triton.backends.ascend.testing", testing)
    by_rows(tuner := tilefwk.autotune(blocks(256, 512), ["cols"])(compiled))
    with Database() as database:
        (row,) = list_entries(database, Selection(), 9)
    assert (row["time_us"], tuner.configs_timings[tuner.best_config][0]) == (20, 0.02)
    by_rows(own := tuned(compiled, 256, 512, timer=Timer(lambda _: 0.5)), 100)
    assert own.configs_timings[own.best_config][0] == 0.5


def test_the_patch_outlasts_the_forks_own_and_names_what_it_misses(compiled, caplog):
    def patched():
        class LibraryTuner(triton.runtime.Autotuner):
            pass

        tilefwk.patch_triton()
        if RELEASE != "3.2":
            from triton.backends.ascend.runtime import max_autotune

            made = max_autotune([triton.Config({}, num_stages=2)], [], kernel_type="vector")(
                compiled
            )
            assert type(made).__module__.startswith("tilefwk")
        assert triton.autotune is tilefwk.autotune
        for _ in range(2):
            LibraryTuner(compiled, compiled.arg_names, blocks(256), [], None, None, do_bench=print)
        assert caplog.text.count("LibraryTuner") == 1

    assert exit_code_in_child(patched) == 0
