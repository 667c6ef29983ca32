"""Several processes on one store, upstream Triton, and a driver in place of the interpreter."""

import json
import multiprocessing
import os
import subprocess
import sys
import time

import pytest

import tilefwk
from support import triton_kernels as kernels
from support.reference import ROOT
from support.triton_kernels import Timer, best, by_rows, tl, torch, triton, tuned
from tilefwk.base.hardware import find_chip
from tilefwk.integrations.triton.stand_ins import StandInDriver
from tilefwk.storage.database import Database
from tilefwk.storage.inventory import Selection, list_entries
from tilefwk.tuning.device.device import Device

FOUR_KERNELS = """
import json, sys
import tilefwk
assert not {"torch", "triton"} & set(sys.modules) and tilefwk.autotune and tilefwk.check_triton
from support.triton_kernels import *
tilefwk.patch_triton()
runs = []
def timer(call, quantiles):
    return runs.append(call()) or [1.0] * 3
def patched(kernel, key, *configs):
    return triton.autotune(list(map(triton.Config, configs)), [key], do_bench=timer)(kernel)
x, out = by_rows(patched(rms_norm, "cols", {"BLOCK": 256}, {"BLOCK": 512}))
torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (200,), eps=1e-6))
x, out = by_rows(patched(softmax, "cols", {"BLOCK": 16}, {"BLOCK": 32}), 12)
torch.testing.assert_close(out, x.softmax(1))
a, b, out = torch.randn(3, 32, 32)
tiles = {"BLOCK": 32, "DEPTH": 16}, {"BLOCK": 32, "DEPTH": 32}
patched(matmul, "size", *tiles)[(1, 1)](a, b, out, 32)
torch.testing.assert_close(out, a @ b)
x, total = torch.zeros(50), torch.zeros(1)
patched(update, "n", {"BLOCK": 64}, {"BLOCK": 128})[(1,)](x, total, 50)
assert (x.unique().tolist(), total.item()) == ([1], 50)
print(len(runs))
"""


def python(*arguments, paths=()):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*paths, ROOT / "tests"]))}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_second_process_makes_no_run():
    first, second = (json.loads(python("-c", FOUR_KERNELS)) for _ in range(2))
    assert (first >= 8, second) == (True, 0)


def test_all_holds_under_upstream_triton():
    if not (upstream := ROOT / ".venv/upstream-triton").is_dir():
        pytest.skip("`make test` installs upstream Triton")
    files = [str(ROOT / f"tests/autotune/test_{name}.py") for name in ("tuning", "modes")]
    program = "import sys, pytest, importlib.metadata as m; assert m.version('triton') == '3.9.0'"
    python("-c", f"{program}; sys.exit(pytest.main(['-xq', *{files}]))", paths=[upstream])


def test_ranks_that_miss_at_once_tune_once(database_url):
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(3), context.Queue()

    def rank():
        torch.set_num_threads(1)
        timer = Timer(lambda block: time.sleep(0.02) or 1 / block)
        start.wait()
        by_rows(tuner := tuned(kernels.double, 256, 512, timer=timer))
        results.put((bool(timer.timed), best(tuner)))

    by_rows(tuned(kernels.double, 256, 512), 10)  # the ranks inherit the imports
    ranks = [context.Process(target=rank, daemon=True) for _ in range(3)]
    for each in ranks:
        each.start()
    assert sorted(results.get(timeout=300) for _ in ranks) == [(False, 512)] * 2 + [(True, 512)]


@pytest.fixture
def compiled(monkeypatch):
    """A kernel as a launch on a device has it, whose binary is the interpreter."""
    driver, kernel = StandInDriver(find_chip("910B3")), triton.JITFunction(kernels.double.fn)
    driver.get_current_device = lambda: 1
    monkeypatch.setattr(triton.runtime.driver, "active", driver)

    def run(x, out, cols, *, grid, warmup, BLOCK, **options):
        assert "num_buffers_warp_spec" in options
        if BLOCK * out.element_size() > 2048 + 4096 * x.is_contiguous():
            output = "error: ub overflow, requires 2359296 bits while 1572864 bits available!"
            raise triton.compiler.errors.MLIRCompilationError("ConvertLinalgRToBinary", output)
        kernels.double[grid](x, out, cols, BLOCK=BLOCK)

    kernel.run = run
    return kernel


def test_a_rank_holds_its_own_device_and_the_driver_names_the_chip(compiled, monkeypatch):
    held, hold = set(), Device.held
    monkeypatch.setattr(Device, "held", lambda self: held.add(self.machine_name) or hold(self))
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "94,95")
    by_rows(tuner := tuned(compiled, 2048, 256, 1024))
    assert (held, best(tuner)) == ({"95"}, 1024)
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


def test_the_fork_may_generate_the_configs(compiled):
    @tilefwk.autotune([], ["n"], {"enable_ascend_autotune": True}, do_bench=lambda *_, **__: [1])
    @triton.jit
    def add_one(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = at < n
        tl.store(out + at, tl.load(x + at, mask=inside) + 1, mask=inside)

    x, out = torch.zeros(2, 4096)
    add_one[lambda meta: (triton.cdiv(4096, meta["BLOCK"]),)](x, out, 4096)
    assert (out.unique().tolist(), best(add_one) > 0) == ([1], True)
