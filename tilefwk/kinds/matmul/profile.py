"""The matmul behind a profiler row. Transposes are not recorded, so shapes must give them away."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_EXPERTS
from tilefwk.kinds.matmul.record import MatmulOp
from tilefwk.kinds.profiled import ProfiledKernel, Slot

# Op types in lower case, with the input slot of the bias. A Gemm adds a whole matrix instead.
_BIAS_SLOTS = {
    **dict.fromkeys(("matmul", "matmulv2", "matmulv3"), 2),
    **dict.fromkeys(("batchmatmul", "batchmatmulv2", "batchmatmulv3"), 2),
    **dict.fromkeys(("gemm", "gemmv3"), 2),
    "gemmv2": 4,
    "quantbatchmatmulv3": 4,
    "weightquantbatchmatmulv2": 6,
    "groupedmatmul": 2,
}


@dataclass(frozen=True)
class _Axis:
    """FRACTAL_NZ shows a length only after padding to a multiple of `unit`."""

    length: int
    unit: int = 1

    def could_be(self, other: "_Axis") -> bool:
        shortest = max(self.length - self.unit, other.length - other.unit) + 1
        return shortest <= min(self.length, other.length)


class _Matrix(NamedTuple):
    stack: tuple[int, ...]
    rows: _Axis
    columns: _Axis

    def turned(self, transposed: bool) -> "_Matrix":
        return _Matrix(self.stack, self.columns, self.rows) if transposed else self


def from_profile(kernel: ProfiledKernel) -> MatmulOp | None:
    op_type = kernel.op_type.lower()
    if op_type not in _BIAS_SLOTS:
        return None
    if len(kernel.inputs) < 2:
        raise InputError("the row does not list both operands")
    if not kernel.outputs or not kernel.outputs[0].shape:
        raise InputError("the row has no output shape, so its transposes are unknown")
    slots = (*kernel.inputs[:2], kernel.outputs[0])
    if any(slot.dtype is None for slot in slots):
        raise InputError("the row does not give the dtypes of its operands and output")
    a, b, output = map(_matrix, slots)
    grouped = op_type == "groupedmatmul"
    if grouped and (a.stack or output.stack or len(b.stack) != 1 or len(kernel.outputs) > 1):
        raise InputError(
            "only a grouped matmul over rows, with its weights in one tensor, can be tuned"
        )

    assumed: list[str] = []
    fields = _sizes(a, b, output, slots, grouped, assumed)
    if grouped:
        fields["group_tokens"] = _even_tokens(fields["m"], b.stack[0], assumed)
    else:
        fields |= _batch(a.stack, b.stack, output.stack, assumed)
    fields["operator"] = kernel.op_type
    if "FRACTAL_NZ" in (slots[0].format, slots[2].format):
        fields["operator"] += " on FRACTAL_NZ activations"
        assumed.append("A and the output are timed as ND, with FRACTAL_NZ's padded sizes")
    fields["bias"] = _has_bias(kernel, op_type, output.columns, assumed)
    fields |= {"dtype": [slots[0].dtype, slots[1].dtype], "out_dtype": slots[2].dtype}
    op = MatmulOp.parse(fields | {"weight_format": slots[1].format, "assumed": assumed})
    return as_in_a_model(op)


def as_in_a_model(op: MatmulOp) -> MatmulOp:
    """With the L2 state that the kernels before it are likely to leave.

    Activations come from the last kernel, and weights from HBM, so the larger side decides. A
    transposed A marks a weight gradient, whose activations were saved long before.
    """
    warm = not op.trans_a and op.a.size_bytes + op.output.size_bytes > op.b.size_bytes
    return op.model_copy(update={"l2": "warm" if warm else "cold"})


def _matrix(slot: Slot) -> _Matrix:
    shape = slot.shape
    if slot.format == "ND" and len(shape) >= 2:
        return _Matrix(shape[:-2], _Axis(shape[-2]), _Axis(shape[-1]))
    if slot.format == "FRACTAL_NZ" and len(shape) >= 4:
        across, down, height, width = shape[-4:]
        return _Matrix(shape[:-4], _Axis(down * height, height), _Axis(across * width, width))
    raise InputError(f"{_shown(slot)} in format {slot.format} is not a matrix that can be tuned")


def _sizes(
    a: _Matrix,
    b: _Matrix,
    output: _Matrix,
    slots: tuple[Slot, ...],
    grouped: bool,
    assumed: list[str],
) -> dict[str, Any]:
    """m, n, k and the transposes. Where shapes allow both, plain weights are a Linear layer's."""
    usual_b = not b.stack and slots[1].format == "ND"
    readings = [
        (trans_a, trans_b, left, right)
        for trans_a in ((False,) if grouped else (False, True))
        for trans_b in (usual_b, not usual_b)
        for left, right in [(a.turned(trans_a), b.turned(trans_b))]
        if left.rows.could_be(output.rows)
        and left.columns.could_be(right.rows)
        and right.columns.could_be(output.columns)
    ]
    if not readings:
        shapes = "{} times {} cannot give {}".format(*map(_shown, slots))
        raise InputError(f"the shapes contradict each other: {shapes}")
    trans_a, trans_b, left, right = readings[0]
    for index, name in enumerate("AB"):
        if len({reading[index] for reading in readings}) > 1:
            taken = "transposed" if readings[0][index] else "not transposed"
            assumed.append(f"{name} is square, and taken as {taken}")
    return {
        "m": min(left.rows.length, output.rows.length),
        "n": min(right.columns.length, output.columns.length),
        "k": min(left.columns.length, right.rows.length),
        "trans_a": trans_a,
        "trans_b": trans_b,
    }


def _batch(
    a: tuple[int, ...], b: tuple[int, ...], output: tuple[int, ...], assumed: list[str]
) -> dict[str, Any]:
    rank = max(len(a), len(b), len(output))
    padded = ((1,) * (rank - len(stack)) + stack for stack in (a, b, output))
    for left, right, result in zip(*padded, strict=True):
        if {left, right} - {1} != {result} - {1}:
            batches = f"batches {list(a)} and {list(b)} cannot give {list(output)}"
            raise InputError(f"the shapes contradict each other: {batches}")
    batch = prod(output)
    if {prod(a), prod(b)} - {1, batch}:
        assumed.append("an operand that only part of the batch shares is timed as not shared")
    return {"batch": batch, "shared": "b" if prod(b) == 1 else "a" if prod(a) == 1 else "none"}


def _even_tokens(tokens: int, experts: int, assumed: list[str]) -> list[int]:
    if not 1 <= experts <= MAX_EXPERTS:
        raise InputError(f"the weights hold {experts} experts, not from 1 to {MAX_EXPERTS}")
    if experts > 1:
        assumed.append(f"tokens per expert are not recorded: {tokens} spread evenly over {experts}")
    each, extra = divmod(tokens, experts)
    return [each + (expert < extra) for expert in range(experts)]


def _has_bias(kernel: ProfiledKernel, op_type: str, columns: _Axis, assumed: list[str]) -> bool:
    position = _BIAS_SLOTS[op_type]
    if position >= len(kernel.inputs):
        return False
    bias = kernel.inputs[position]
    if not bias.shape or 0 in bias.shape:
        return False
    if op_type.startswith("gemm"):
        assumed.append("the matrix that Gemm adds is timed as a bias")
    elif bias.format == "ND" and not columns.could_be(_Axis(bias.shape[-1])):
        mismatch = f"a bias of {_shown(bias)} for {columns.length} columns"
        raise InputError(f"the shapes contradict each other: {mismatch}")
    return True


def _shown(slot: Slot) -> str:
    return "x".join(map(str, slot.shape)) or "a scalar"
