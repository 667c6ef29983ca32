"""The matmul behind a profiler row. Transposes are not recorded, so shapes must give them away.

No profile records the tokens of each expert of a grouped matmul. Its op follows from the shapes
alone, as the stock kernel's tiling does, so its key is the same in every profile. Under expert
parallelism most rows are an empty part of a buffer. The row's times then give `work_share`, which
scales what is simulated and is in no key.
"""

import re
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_EXPERTS
from tilefwk.kinds.matmul.cost import roofline_us
from tilefwk.kinds.matmul.problem import GroupedProduct
from tilefwk.kinds.matmul.record import MatmulOp
from tilefwk.kinds.profiled import ProfiledKernel, Slot, left_out

# Op types in lower case, with the slot of the bias in a row that lists omitted inputs too.
_BIAS_SLOTS = {
    **dict.fromkeys(("matmul", "batchmatmul", "transposebatchmatmul"), 2),
    "gemm": 2,  # which adds a whole matrix instead
    "gemmv2": 4,
    **dict.fromkeys(("quantbatchmatmul", "quantmatmul"), 4),
    "quantbatchmatmulv4": 2,
    "weightquantbatchmatmul": 6,
    "groupedmatmul": 2,
    "groupedmatmulswigluquant": None,
}
_FRACTALS = ((16, 8), (16, 16), (16, 32), (16, 64))  # 16 rows of 32 bytes
_INT4_PER_INT32 = 8
_COUNTER_SLACK = 1.05
_USUAL_SHARE_OF_ROOFLINE = 0.7  # that matmuls of a few rows reach in real profiles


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
    spelling = kernel.op_type.lower().removeprefix("aclnn")
    op_type = spelling if spelling in _BIAS_SLOTS else re.sub(r"(weightnz)?(v\d+)?$", "", spelling)
    if op_type not in _BIAS_SLOTS:
        return None
    assumed: list[str] = []
    slots, extras = _operands(kernel, op_type, assumed)
    a, b, output = map(_matrix, slots)
    grouped = op_type.startswith("grouped")
    has_lists = op_type == "groupedmatmul" and len(kernel.outputs) > 1
    if grouped and (a.stack or output.stack or len(b.stack) != 1 or has_lists):
        raise InputError(
            "only a grouped matmul over rows, with its weights in one tensor, can be tuned"
        )
    fields = _sizes(a, b, output, slots, grouped, assumed)
    if not grouped:
        fields |= _batch(a.stack, b.stack, output.stack, assumed)
    fields["operator"] = kernel.op_type
    if "FRACTAL_NZ" in (slots[0].format, slots[2].format):
        fields["operator"] += " on FRACTAL_NZ activations"
        assumed.append("A and the output are timed as ND, with FRACTAL_NZ's padded sizes")
    fields |= {"dtype": [slots[0].dtype, slots[1].dtype], "out_dtype": slots[2].dtype}
    plain = MatmulOp.parse(fields | {"weight_format": slots[1].format})
    bias = _has_bias(plain, op_type, extras, output.columns, assumed)
    op = plain.model_copy(update={"bias": bias, "assumed": tuple(assumed)})
    if grouped:
        return with_work_share(as_in_a_model(with_even_groups(op, b.stack[0])), kernel)
    return as_in_a_model(op)


def as_in_a_model(op: MatmulOp) -> MatmulOp:
    """Give an op the L2 state that the kernels before it are likely to leave.

    Activations come from the last kernel, and weights from HBM, so the larger side decides. A
    transposed A marks a weight gradient, whose activations were saved long before.
    """
    warm = not op.trans_a and op.a.size_bytes + op.output.size_bytes > op.b.size_bytes
    return op.model_copy(update={"l2": "warm" if warm else "cold"})


def _operands(
    kernel: ProfiledKernel, op_type: str, assumed: list[str]
) -> tuple[tuple[Slot, Slot, Slot], list[Slot]]:
    """A, B and the output as a plain product has them; and the other inputs."""
    inputs = list(kernel.inputs)
    if len(inputs) < 2:
        raise InputError("the row does not list both operands")
    if not kernel.outputs or not kernel.outputs[0].shape:
        raise InputError("the row has no output shape, so its transposes are unknown")
    output, weights_at = kernel.outputs[0], 1
    if op_type == "groupedmatmulswigluquant":  # the tokens' scales and the groups may come first
        weights_at = max(range(1, len(inputs)), key=lambda at: inputs[at].elements)
        output = replace(output, shape=(*output.shape[:-1], 2 * output.shape[-1]))
        assumed.append("the gated unit and the quantisation after the product are free")
    b, a = inputs.pop(weights_at), inputs.pop(0)
    if None in (a.dtype, b.dtype, output.dtype):
        raise InputError("the row does not give the dtypes of its operands and output")
    if b.dtype == "int32" and b.shape:
        b = replace(b, shape=(*b.shape[:-1], b.shape[-1] * _INT4_PER_INT32), dtype="int4")
        assumed.append(f"each int32 of the weights holds {_INT4_PER_INT32} int4 values")
    if op_type == "transposebatchmatmul":
        a, output = _with_batch_first(a, b, output)
        assumed.append("the transposes around the product are free")
    return (a, b, output), inputs


def _with_batch_first(a: Slot, b: Slot, output: Slot) -> tuple[Slot, Slot]:
    """The output has the tokens first, and so may A. Only B always starts with the batch."""
    stack = _matrix(b).stack
    if len(a.shape) != 3 or len(stack) != 1 or not a.elements or stack[0] not in a.shape[:2]:
        raise InputError(f"the shapes contradict each other: {a} and {b} share no batch")
    (batch,), (first, second, k) = stack, a.shape
    tokens = second if first == batch else first
    columns = output.elements // (batch * tokens)
    return replace(a, shape=(batch, tokens, k)), replace(output, shape=(batch, tokens, columns))


def _matrix(slot: Slot) -> _Matrix:
    shape = slot.shape
    is_fractal = slot.format == "FRACTAL_NZ" and len(shape) >= 4 and shape[-2:] in _FRACTALS
    if slot.format in ("ND", "FRACTAL_NZ") and len(shape) >= 2 and not is_fractal:
        return _Matrix(shape[:-2], _Axis(shape[-2]), _Axis(shape[-1]))
    if is_fractal:  # else the row shows the shape before the conversion
        across, down, height, width = shape[-4:]
        return _Matrix(shape[:-4], _Axis(down * height, height), _Axis(across * width, width))
    raise InputError(f"{slot} in format {slot.format} is not a matrix that can be tuned")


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
        shapes = "{} times {} cannot give {}".format(*slots)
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


def _has_bias(
    op: MatmulOp, op_type: str, extras: list[Slot], columns: _Axis, assumed: list[str]
) -> bool:
    """Scales, offsets and the list of groups are part of the op already, and have no field."""
    given = [slot for slot in extras if slot.elements]
    position = _BIAS_SLOTS[op_type]
    placed = extras[position - 2 : position - 1] if position else []
    if op_type.startswith("gemm"):
        addends = [slot for slot in given if slot.elements > 1 or slot in placed]
        assumed += ["the matrix that Gemm adds is timed as a bias"] * bool(addends)
        return bool(addends)
    if op_type.startswith("grouped"):
        given = [slot for slot in given if slot.dtype != "int64" or len(slot.shape) > 2]
    by_column = [s for s in given if s.format != "ND" or columns.could_be(_Axis(s.shape[-1]))]
    if op.dtype[1] not in ("fp8", "int8", "int4"):
        if given and not by_column and given[0] in placed:
            mismatch = f"a bias of {given[0]} for {columns.length} columns"
            raise InputError(f"the shapes contradict each other: {mismatch}")
        assumed += left_out([*by_column[1:], *(each for each in given if each not in by_column)])
        return bool(by_column)
    if any(slot.dtype == "uint8" for slot in given):
        assumed.append("the scales of MXFP8's blocks are timed as one for each column")
        return any(slot.dtype != "uint8" for slot in by_column)
    per_token = [slot for slot in given if slot.dtype == "fp32" and slot.shape[-1] == op.m]
    assumed += left_out(s for s in given if s not in (*by_column, *per_token) and s.elements > 1)
    if position is None or any(slot.dtype == "int32" for slot in by_column):
        return position is not None
    if not all(slot.elements for slot in extras):
        return any(slot in by_column for slot in placed)  # an empty slot shows that all are listed
    return _is_more_than_scales(op, given, by_column, assumed)


def _is_more_than_scales(
    op: MatmulOp, given: list[Slot], by_column: list[Slot], assumed: list[str]
) -> bool:
    """Whether a quantised product has a bias of floats, in a row without empty slots."""
    scale, last = given[:1], given[-1:]
    others = by_column[1:] if scale == by_column[:1] else by_column
    if not others:
        return False
    if last == others[-1:] and last[0].dtype == "fp32" and last[0].shape == (op.m,):
        if len(others) == 1:
            assumed.append("the last input is a scale for each token, and not a bias")
        return len(others) > 1
    # Weights that are widened have an offset like their scale, and so has an int8 output.
    may_have_offset = (
        others[:1] == scale if op.dtype[0] in ("fp16", "bf16") else op.out_dtype == "int8"
    )
    if may_have_offset and len(others) == 1:
        assumed.append("the input after the scale is an offset, and not a bias")
        return False
    return True


def with_even_groups(op: MatmulOp, experts: int) -> MatmulOp:
    """Spread the rows of a plain product evenly over the experts."""
    if not 1 <= experts <= MAX_EXPERTS:
        raise InputError(f"the weights hold {experts} experts, not from 1 to {MAX_EXPERTS}")
    each, extra = divmod(op.m, experts)
    groups = [each + (expert < extra) for expert in range(experts)]
    notes = [f"tokens per expert are not recorded: {op.m} spread evenly over {experts}"]
    assumed = (*op.assumed, *notes) if experts > 1 else op.assumed
    return MatmulOp.parse(op.model_dump() | {"group_tokens": groups, "assumed": assumed})


def with_work_share(op: MatmulOp, kernel: ProfiledKernel) -> MatmulOp:
    """Say how much of its work the kernel did, if it was too fast to have done all."""
    chip, duration_us = kernel.chip, kernel.duration_us
    if not (chip and duration_us and kernel.most_macs and op.m * op.n * op.k):
        return op
    product = GroupedProduct.of(op, chip.cube_cores)
    full_us = roofline_us(product, chip)
    most_rows = kernel.most_macs * product.macs_against_fp16 / (op.n * op.k)
    if op.m <= _COUNTER_SLACK * most_rows and full_us <= duration_us:
        return op
    least_us = max(kernel.mac_us or 0.0, _USUAL_SHARE_OF_ROOFLINE * duration_us)
    share = min(least_us, duration_us, full_us) / full_us
    guess = (
        f"the {op.m} rows are a buffer's capacity: the profile's times allow about {share:.0%} of "
        "that work, and the simulated times are scaled to it"
    )
    return op.model_copy(update={"work_share": share, "assumed": (guess, *op.assumed)})
