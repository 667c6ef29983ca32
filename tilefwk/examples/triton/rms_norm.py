"""An RMS norm in Triton, tuned by tilefwk. With TRITON_INTERPRET=1 it needs no device."""

import torch
import triton
import triton.language as tl

import tilefwk


@tilefwk.autotune(
    configs=[
        triton.Config({"BLOCK_ROWS": 64, "BLOCK_COLS": 1024}),  # overflows the unified buffer
        triton.Config({"BLOCK_ROWS": 1, "BLOCK_COLS": 1024}),
        triton.Config({"BLOCK_ROWS": 8, "BLOCK_COLS": 1024}),
        triton.Config({"BLOCK_ROWS": 16, "BLOCK_COLS": 512}),  # fast, but too short for the row
    ],
    key=["rows", "cols"],
    buckets={"rows": triton.next_power_of_2},
    soc="910B2",
)
@triton.jit
def rms_norm(x, weight, out, rows, cols, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    col = tl.arange(0, BLOCK_COLS)[None, :]
    inside = (row < rows) & (col < cols)
    values = tl.load(x + row * cols + col, mask=inside, other=0.0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(values * values, 1) / cols + 1e-6)
    result = values * scale[:, None] * tl.load(weight + col, mask=col < cols).to(tl.float32)
    tl.store(out + row * cols + col, result.to(out.dtype.element_ty), mask=inside)


def normalise(x, weight):
    out, (rows, cols) = torch.empty_like(x), x.shape
    rms_norm[lambda meta: (triton.cdiv(rows, meta["BLOCK_ROWS"]),)](x, weight, out, rows, cols)
    return out


if __name__ == "__main__":
    normalise(torch.randn(24, 1000).half(), torch.randn(1000).half())
    print(rms_norm.best_config.kwargs)
