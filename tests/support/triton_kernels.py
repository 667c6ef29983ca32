"""Triton kernels under the interpreter, and a timer that gives each config a set time."""

import multiprocessing
import os

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported

import torch
import triton
import triton.language as tl

import tilefwk
from tilefwk.integrations.triton.compiler import fork_version
from tilefwk.storage.database import Database
from tilefwk.storage.inventory import Selection, list_entries

RELEASE = fork_version()[:3] or "upstream"  # 3.2, 3.6 or upstream


@triton.jit
def inverse_rms(values, cols):
    return 1 / tl.sqrt(tl.sum(values * values, 0) / cols + 1e-6)


@triton.jit
def rms_norm(x, out, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < cols
    values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + at, (values * inverse_rms(values, cols)).to(out.dtype.element_ty), mask=inside)


@triton.jit
def softmax(x, out, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < cols
    values = tl.load(x + at, mask=inside, other=-float("inf"))
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(out + at, powers / tl.sum(powers, 0), mask=inside)


@triton.jit
def double(x, out, cols, BLOCK: tl.constexpr):
    """A block that is too short leaves the row's end as it was. 4096 does not compile."""
    tl.static_assert(BLOCK != 4096, "too large")
    at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < cols
    tl.store(out + at, 2 * tl.load(x + at, mask=inside), mask=inside)


@triton.jit
def matmul(a, b, out, size, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, size, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        left, right = a + rows * size + depth[None, :], b + depth[:, None] * size + cols
        total += tl.dot(tl.load(left), tl.load(right))
    tl.store(out + rows * size + cols, total.to(out.dtype.element_ty))


@triton.jit
def update(x, total, n, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
    """Adds 1 in place, and adds the new sum to `total`."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < (n + BLOCK if EVEN else n)
    values = tl.load(x + at, mask=inside, other=-1.0) + 1
    tl.store(x + at, values, mask=inside)
    tl.atomic_add(total, tl.sum(values, 0))


@triton.jit
def ragged_sum(x, lens, out, COLS: tl.constexpr, BLOCK: tl.constexpr):
    """A short block writes all that a long one does, and only the lengths say if it is wrong."""
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * COLS + at, mask=at < tl.load(lens + row), other=0.0)
    tl.store(out + row, tl.sum(values, 0))


def stored_count():
    with Database() as database:
        return len(list_entries(database, Selection(), None))


def blocks(*sizes):
    return [triton.Config({"BLOCK": size}) for size in sizes]


class Timer:
    """A `do_bench` that launches once, and answers with the time of the block that it saw."""

    def __init__(self, times_ms=lambda block: 1 / block):
        self.times_ms, self.timed, self.launched = times_ms, [], []

    def __call__(self, call, quantiles):
        call()
        self.timed.append(self.launched[-1])
        return [self.times_ms(self.launched[-1])] * len(quantiles)


def tuned(kernel, *sizes, timer=None, key=("cols",), **options):
    """A new autotuner knows as little as a new process."""
    timer, configs = timer or Timer(), blocks(*sizes)
    for config in configs:
        config.pre_hook = lambda arguments: timer.launched.append(arguments["BLOCK"])
    tuner = tilefwk.autotune(configs, list(key), do_bench=timer, **options)(kernel)
    tuner.timer = timer
    return tuner


def by_rows(tuner, cols=200, dtype=torch.float32, out=None):
    x = torch.randn(2, cols, generator=torch.Generator().manual_seed(cols)).to(dtype)
    out = torch.zeros_like(x) if out is None else out
    tuner[(2,)](x, out, cols)
    return x, out


def exit_code_in_child(work):
    """For work that changes Triton for good. A fork saves importing torch again."""
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(600)
    process.kill()
    return process.exitcode


def best(tuner):
    return tuner.best_config.kwargs["BLOCK"]
