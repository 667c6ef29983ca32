"""A vector op from a profiler row. Attributes are never recorded, so shapes must give them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from math import prod
from operator import eq, le
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_RANK
from tilefwk.kinds.profiled import ProfiledKernel, Slot, left_out
from tilefwk.kinds.vector.names import find_op
from tilefwk.kinds.vector.record import VectorOp
from tilefwk.kinds.vector.serving_ops import INDEX_DTYPES, serving_fields
from tilefwk.kinds.vector.shapes import Shape, resized
from tilefwk.kinds.vector.table import FUSED, OPS

_AUTOFUSE_TYPES = ("ascbackend", "fusedascbackend", "autofuse")
_BY_VALUES = "what it reads depends on tensor values, which a profile does not record"
_FUSED_BY_GRAPH_MODE = "graph mode fused several ops into it, and the profile does not say which"
_REASONS = {
    "MemSet": "the profile does not say how many bytes it clears",
    "TransData": "it converts to or from a padded format, which has no template",
    "AsStrided": "the profile does not record its strides",
    "AutomaticBufferFusionOp": _FUSED_BY_GRAPH_MODE,
    **dict.fromkeys(("Gather", "Index", "NonZero", "EmbeddingDenseGrad", "NLLLoss"), _BY_VALUES),
}
_FOREACH = {"ForeachAddList": ("Axpy", 2), "ForeachMulScalar": ("Muls", 1)}
# The slots that are the formula's inputs, where others come between them.
_SLOTS = {
    "ApplyAdamW": (0, 1, 2, 10),
    "ApplyAdam": (0, 1, 2, 9),
    "ApplyMomentum": (0, 1, 3),
    "ApplyGradientDescent": (0, 2),
    "BatchNorm": (0, 1, 2),
    "InstanceNorm": (0, 1, 2),
}
_ONLY_DATA_FORMS = ("reduce", "expand", "slice", "transpose")  # later slots hold attributes


def from_profile(kernel: ProfiledKernel) -> VectorOp | None:
    if kernel.op_type.lower().startswith(_AUTOFUSE_TYPES):
        problem = "AutoFuse compiled it, and the profile does not say from which ops"
        raise InputError(problem, "describe them as a graph in a workload file")
    if kernel.op_type in _FOREACH:
        return _over_lists(kernel, *_FOREACH[kernel.op_type])
    if serving := serving_fields(kernel):
        return VectorOp.parse(serving | {"autofuse": False, "static": kernel.is_static})
    name = find_op(kernel.op_type)
    if name is None or name == FUSED:
        if reason := _REASONS.get(kernel.op_type.removesuffix("D").removesuffix("V2")):
            raise InputError(reason)
        return None
    assumed: list[str] = []
    slots = _data_slots(name, kernel, assumed)
    fields: dict[str, Any] = {
        "op": name,
        "dtype": [slot.dtype for slot in slots] or _first_output(kernel).dtype,
        "inputs": [slot.shape for slot in slots],
        "out_dtype": kernel.outputs[0].dtype if kernel.outputs else None,
        "autofuse": False,
        "static": kernel.is_static,
        # Flat tensors are an optimiser's, whose kernels stream through far more than L2 holds.
        "write_back": max((len(slot.shape) for slot in slots), default=0) == 1,
        **_attributes(name, [slot.shape for slot in slots], kernel, assumed),
    }
    op = VectorOp.parse(fields | {"assumed": assumed})
    _check_outputs(op, kernel)
    return op


def _data_slots(name: str, kernel: ProfiledKernel, assumed: list[str]) -> list[Slot]:
    definition, slots = OPS[name], list(kernel.inputs)
    padded = {slot.format for slot in (*slots, *kernel.outputs) if slot.shape} - {"ND"}
    is_flat = definition.form == "map" and len({slot.shape for slot in slots if slot.shape}) <= 1
    if padded and not is_flat:
        raise InputError(f"format {min(padded)} hides the real axes")
    if name == "Fill":
        return []
    if name in _SLOTS and len(slots) > _SLOTS[name][-1]:
        slots = [slots[index] for index in _SLOTS[name]]
    elif definition.form in _ONLY_DATA_FORMS:
        assumed += left_out(each for each in slots[1:] if each.elements > MAX_RANK)
        slots = slots[:1]
    elif name == "Split":  # the axis or the sizes may come first
        slots = sorted(slots, key=lambda slot: prod(slot.shape))[-1:]
    elif name == "Concat":  # an axis given as a tensor has one element and a lower rank
        slots = [slot for slot in slots if len(slot.shape) == len(_first_output(kernel).shape)]
    required = sum(default is None for default in definition.parameters.values())
    if not definition.is_variadic:
        slots[required:] = _optional_slots(name, slots, required, assumed)
    if not slots or any(slot.dtype is None for slot in slots):
        raise InputError("the profile gives no type for one of its inputs")
    return slots


def _optional_slots(name: str, slots: list[Slot], required: int, assumed: list[str]) -> list[Slot]:
    """Return the optional inputs that are given.

    They move up, since a scale, an offset and a bias cost the same.
    """
    definition = OPS[name]
    given = [slot for slot in slots[required:] if slot.elements]
    room = len(definition.parameters) - required
    if len(given) > room and definition.lowers:  # such a kernel is typed as its first op
        raise InputError(_FUSED_BY_GRAPH_MODE)
    groups = [slot for slot in given if slot.dtype in INDEX_DTYPES and name == "DynamicQuant"]
    if groups:  # the smoothing scales have a row for each expert
        given = [replace(slot, shape=slot.shape[-1:]) for slot in given if slot not in groups]
        assumed.append("all rows hold tokens, which share one expert's scales")
    assumed += left_out(given[room:])
    return given[:room]


def _attributes(
    name: str, shapes: Sequence[Shape], kernel: ProfiledKernel, assumed: list[str]
) -> dict[str, Any]:
    form = OPS[name].form
    if form in ("map", "dropout", "norm"):
        if name == "Cast":
            _first_output(kernel)
        return {}
    output = _first_output(kernel).shape
    if form == "expand":
        return {"shape": output}
    if form == "slice":
        is_strided = "strided" in kernel.op_type.lower()
        assumed.append("the slice starts at the origin" + ", with strides of 1" * is_strided)
        return {"shape": _with_dropped_axes(shapes[0], output)}
    if form == "reduce":
        return _reduction(shapes[0], output, assumed)
    if form == "transpose":
        return {"perm": _permutation(shapes[0], output, assumed)}
    if form == "channels":
        return _channel_groups(name, kernel, assumed)
    if form == "split":
        if any(slot.shape != output for slot in kernel.outputs):
            raise InputError("its pieces differ in size", "describe each as a Slice")
        return {"axis": _changed_axis(shapes[0], output), "groups": len(kernel.outputs)}
    if form == "concat" or name in ("Glu", "SwiGlu", "GeGlu", "SwiGluGrad"):
        return {"axis": _changed_axis(shapes[0], output)}
    if name != "DynamicQuant":
        assumed.append(
            "the halves of the last axis rotate"
            if form == "halves"
            else "it runs along the last axis"
        )
    return {}


def _with_dropped_axes(whole: Shape, part: Shape) -> Shape:
    """The part at the rank of the whole, with as many axes as possible uncut."""
    if len(part) >= len(whole) or len(whole) > MAX_RANK:
        return part
    shapes = [
        tuple(part[kept.index(axis)] if axis in kept else 1 for axis in range(len(whole)))
        for kept in combinations(range(len(whole)), len(part))
    ]
    return max(shapes, key=lambda shape: (all(map(le, shape, whole)), sum(map(eq, shape, whole))))


def _changed_axis(shape: Shape, output: Shape) -> int:
    pairs = enumerate(zip(shape, output, strict=False))
    return max((axis for axis, (before, after) in pairs if before != after), default=-1)


def _channel_groups(name: str, kernel: ProfiledKernel, assumed: list[str]) -> dict[str, Any]:
    """The second output holds a mean for each group of each item."""
    assumed.append("channels are axis 1, and the statistics are computed, as in training")
    if name != "GroupNorm":
        return {}
    if len(kernel.outputs) < 2 or not kernel.outputs[1].shape:
        raise InputError("the row lacks the means that give the count of groups")
    y, means = kernel.outputs[:2]
    return {"groups": prod(means.shape) // max(prod(y.shape[:1]), 1)}


def _reduction(shape: Shape, output: Shape, assumed: list[str]) -> dict[str, Any]:
    shape = shape or (1,)
    sized = [axis for axis, size in enumerate(shape) if size != 1]
    kept = [size for size in output if size != 1]
    choices = [
        tuple(axis for axis in sized if axis not in axes)
        for axes in combinations(sized[:MAX_RANK], len(kept))
        if [shape[axis] for axis in axes] == kept
    ]
    if len(output) == len(shape):
        choices = [axes for axes in choices if resized(shape, axes, 1) == output]
    if not choices:
        raise InputError(f"no reduction of {list(shape)} gives {list(output)}")
    if not choices[0]:  # only axes of size 1 go
        units = [axis for axis in range(len(shape)) if axis not in sized]
        return {"inputs": [shape if units else (*shape, 1)], "axis": units or -1}
    if len(choices) > 1:
        assumed.append(f"it reduces axes {list(choices[0])}; others give the same shape")
    return {"axis": choices[0], "keep_dims": len(output) == len(shape)}


def _permutation(shape: Shape, output: Shape, assumed: list[str]) -> list[int]:
    if sorted(shape) != sorted(output):
        raise InputError(f"no transpose of {list(shape)} gives {list(output)}")
    if shape == output:
        raise InputError("its shapes do not say which axes are swapped")
    if len({size for size in shape if size != 1}) < sum(size != 1 for size in shape):
        assumed.append("axes of equal size keep their order")
    waiting = {size: [axis for axis, each in enumerate(shape) if each == size] for size in shape}
    return [waiting[size].pop(0) for size in output]


def _over_lists(kernel: ProfiledKernel, name: str, lists: int) -> VectorOp:
    elements = sum(prod(slot.shape) for slot in kernel.outputs)
    tensors = kernel.inputs[: lists * len(kernel.outputs)]
    if not elements or sum(prod(slot.shape) for slot in tensors) != lists * elements:
        raise InputError("its lists of inputs and outputs do not match")
    fields = {
        "op": name,
        "dtype": tensors[0].dtype,
        "inputs": [[elements]] * lists,
        "autofuse": False,
    }
    return VectorOp.parse(fields | {"assumed": ["each list of tensors is one long tensor"]})


def _first_output(kernel: ProfiledKernel) -> Slot:
    if not kernel.outputs or kernel.outputs[0].dtype is None:
        raise InputError("the profile does not give its output")
    return kernel.outputs[0]


def _check_outputs(op: VectorOp, kernel: ProfiledKernel) -> None:
    """Every recorded output must be one that the formula gives. Versions differ in their order."""
    sizes = [tensor.elements for tensor in op.miniature().outputs]
    for index, slot in enumerate(kernel.outputs):
        is_unused = index and slot.elements <= 1  # written as empty, or as [1]
        if not is_unused and prod(slot.shape) not in (sizes if index else sizes[:1]):
            raise InputError(f"output {index} is {list(slot.shape)}, which its inputs do not give")
