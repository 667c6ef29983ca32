"""Several processes on one store, and the other releases of Triton."""

import json
import multiprocessing
import os
import subprocess
import sys
import time

import pytest

from support import triton_kernels as kernels
from support.reference import ROOT
from support.triton_kernels import Timer, best, by_rows, torch, tuned
from tilefwk.tuning.device.device import Device

IS_SOAK = bool(os.environ.get("TILEFWK_SOAK"))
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
x, total = torch.ones(50), torch.zeros(1)
patched(update, "n", {"BLOCK": 64}, {"BLOCK": 128})[(1,)](x, total, 50)
assert (x.unique().tolist(), total.item()) == ([2], 100)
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


@pytest.mark.parametrize(
    ("folder", "release", "more"),
    [
        ("upstream-triton", "upstream", ["tuning", "modes"]),
        ("triton-ascend-3.6", "3.6", ["compiler", "devices", *["tuning", "modes"] * IS_SOAK]),
    ],
)
def test_all_holds_under_the_other_tritons(folder, release, more):
    if not (installed := ROOT / ".venv" / folder).is_dir():
        pytest.skip("`make test` installs it")
    names = ["rules", "cases", *more]
    files = [str(ROOT / f"tests/autotune/test_{name}.py") for name in names]
    program = f"import sys, pytest, support.triton_kernels as k; assert k.RELEASE == {release!r}"
    python("-c", f"{program}; sys.exit(pytest.main(['-xq', *{files}]))", paths=[installed])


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


def test_programs_in_the_interpreter_wait_for_no_other(monkeypatch):
    monkeypatch.setattr(Device, "_locked", lambda *_: pytest.fail("it took the machine's lock"))
    by_rows(tuner := tuned(kernels.double, 256, 512))
    assert best(tuner) == 512
