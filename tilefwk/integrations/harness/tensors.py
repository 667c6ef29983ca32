"""Making inputs, and comparing every element of an output."""

from collections.abc import Sequence

import torch

_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
# Two units in the last place of a 16-bit result. fp32 may be multiplied as HF32, with fp16's bits.
_TOLERANCES = {"fp16": 2**-9, "bf16": 2**-6, "fp32": 2**-9}


class WrongResultError(Exception):
    """Says what is wrong with the output."""


def torch_dtype(name: str) -> torch.dtype:
    return _FLOATS.get(name) or getattr(torch, name)


def signed_random(shape: Sequence[int], dtype: str, device: str = "cpu") -> torch.Tensor:
    """Constant inputs would hide a kernel that sums the wrong elements."""
    return torch.randn(tuple(shape), dtype=torch_dtype(dtype), device=device)


def require_close(output: torch.Tensor, expected: torch.Tensor, dtype: str, what: str) -> None:
    """Raise an error unless an output is close to its reference.

    Both are fp32 on the host. An element near 0 may be off by as much as a typical one.
    """
    elements, tolerance = f"of {output.numel():,} elements", _TOLERANCES[dtype]
    if unwritten := int(output.isnan().sum()):
        raise WrongResultError(f"{unwritten:,} {elements} were not written, or are NaN")
    typical = float(expected.square().mean().sqrt())
    is_close = torch.isclose(output, expected, rtol=tolerance, atol=tolerance * typical)
    if wrong := int((~is_close).sum()):
        raise WrongResultError(f"{wrong:,} {elements} differ from {what}")
