"""tilefwk.autotune beside upstream Triton's autotuner: the winner, and a second process's start.

Usage: python tools/compare_autotuners.py     (on a machine with a GPU and upstream Triton)

With TRITON_INTERPRET=1 it rehearses on the CPU, where its figures say nothing about a device.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import torch
import triton
import triton.language as tl
import triton.testing

import tilefwk

IS_REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE, ROWS, COLS = ("cpu", 4, 100) if IS_REHEARSAL else ("cuda", 8192, 4000)
CONFIGS = [
    triton.Config({"ROWS": rows}, num_warps=warps) for rows in (1, 2, 4) for warps in (2, 4, 8, 16)
]


@triton.jit
def rms_norm(x, out, cols, COLS: tl.constexpr, ROWS: tl.constexpr):
    col = tl.arange(0, COLS)[None, :]
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]) * cols + col
    values = tl.load(x + at, mask=col < cols, other=0.0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(values * values, 1) / cols + 1e-6)
    tl.store(out + at, (values * scale[:, None]).to(out.dtype.element_ty), mask=col < cols)


def wall_clock(call, quantiles):
    started = time.perf_counter()
    call()
    return [1e3 * (time.perf_counter() - started)] * len(quantiles)


def launch(kernel, x, **config):
    out, block = torch.empty_like(x), triton.next_power_of_2(COLS)
    kernel[lambda meta: (ROWS // meta["ROWS"],)](x, out, COLS, block, **config)
    return out


def first_result(tuner_name, x):
    """The winner's position, and the seconds from the decorator to a result on the host."""
    started = time.perf_counter()
    autotune = {"triton": triton.autotune, "tilefwk": tilefwk.autotune}[tuner_name]
    kernel = autotune(CONFIGS, ["cols"], do_bench=wall_clock if IS_REHEARSAL else None)(rms_norm)
    out = launch(kernel, x).cpu()
    seconds = time.perf_counter() - started
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (COLS,), eps=1e-6).cpu())
    return CONFIGS.index(kernel.best_config), seconds


def main():
    x = torch.randn(ROWS, COLS, device=DEVICE).half()
    if sys.argv[1:]:
        print(json.dumps(first_result(sys.argv[1], x)))
        return
    do_bench = wall_clock if IS_REHEARSAL else triton.testing.do_bench
    for name in ("triton", "tilefwk"):
        with tempfile.TemporaryDirectory() as folder:
            own = {"TILEFWK_DB": f"sqlite:///{folder}/store.db", "TRITON_CACHE_DIR": folder}
            (_, first_seconds), (winner, second_seconds) = (
                json.loads(subprocess.check_output([sys.executable, __file__, name], env=env))
                for env in [os.environ | own] * 2
            )
        config = CONFIGS[winner].all_kwargs()
        time_ms = do_bench(lambda c=config: launch(rms_norm, x, **c), quantiles=(0.5, 0.2, 0.8))[0]
        print(
            f"{name}: {config} takes {1e3 * time_ms:,.1f} us; the first result comes after "
            f"{first_seconds:.2f} s, and in a second process after {second_seconds:.2f} s"
        )


if __name__ == "__main__":
    main()
