"""A product under this process's bank, with every element checked against the host's."""

from functools import partial

import torch
import torch_npu

from tilefwk.integrations.harness.tensors import require_close, signed_random, torch_dtype
from tilefwk.integrations.harness.timing import Timer

_FRACTAL_NZ = 29


def time_us(
    timer: Timer,
    *,
    dtype: str,
    m: int,
    n: int,
    k: int,
    trans_a: bool,
    trans_b: bool,
    bias: bool,
    weight_format: str,
) -> float:
    stored_a = signed_random((k, m) if trans_a else (m, k), dtype)
    stored_b = signed_random((n, k) if trans_b else (k, n), dtype)
    expected = _viewed(stored_a.float(), trans_a) @ _viewed(stored_b.float(), trans_b)

    weight = stored_b.to(timer.device)
    if weight_format == "FRACTAL_NZ":
        torch_npu.npu.config.allow_internal_format = True
        weight = torch_npu.npu_format_cast(weight, _FRACTAL_NZ)
    a, b = _viewed(stored_a.to(timer.device), trans_a), _viewed(weight, trans_b)
    output = torch.empty((m, n), dtype=torch_dtype(dtype), device=timer.device)
    launch, row = partial(torch.matmul, a, b, out=output), None
    if bias:
        row = signed_random((n,), dtype) * k**0.5  # as large as the sums, so that its loss shows
        expected += row.float()
        row = row.to(timer.device)
    if bias or trans_b:
        launch = partial(torch.nn.functional.linear, a, b.t(), row, out=output)

    def check() -> None:
        output.fill_(torch.nan)  # the buffer may hold the right answer already
        launch()
        require_close(output.cpu().float(), expected, dtype, "the host's product")

    check()
    launch_us = timer.time_us(launch)
    check()  # a kernel may depend on what an earlier launch left in its workspace
    return launch_us


def _viewed(stored: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    """The operator tells a transposed operand by its strides."""
    return stored.t() if is_transposed else stored
