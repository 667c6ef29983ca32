"""One use of a table op: its attributes, checked against its inputs, and the tensors it gives."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from math import gcd, prod
from typing import NamedTuple, TypeAlias

from tilefwk.base.dtypes import dtype_bits, is_float
from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_ELEMENTS, MAX_VECTOR_INPUTS
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.vector.table import OPS, Definition, Form, Result

Shape: TypeAlias = tuple[int, ...]

# The attributes that each form reads besides `out_dtype`.
_ATTRIBUTES: dict[Form, tuple[str, ...]] = {
    "map": (),
    "dropout": (),
    "expand": ("shape",),
    "reduce": ("axis", "keep_dims"),
    "softmax": ("axis",),
    "norm": ("axis",),
    "channels": ("groups",),
    "halves": ("axis",),
    "slice": ("shape", "offsets"),
    "concat": ("axis",),
    "split": ("axis", "groups"),
    "transpose": ("perm",),
}
REDUCING_FORMS = ("reduce", "softmax", "norm")
FUSIBLE_FORMS = ("map", "expand", *REDUCING_FORMS)
_USUAL_GROUPS = 32


class Call(NamedTuple):
    op: str
    axis: Shape | None = None
    keep_dims: bool = False
    out_dtype: str | None = None  # of the first output
    shape: Shape | None = None
    offsets: Shape | None = None
    perm: Shape | None = None
    groups: int | None = None

    @property
    def definition(self) -> Definition:
        return OPS[self.op]

    @property
    def results(self) -> tuple[Result, ...]:
        copies = self.groups if self.definition.form == "split" else None
        return self.definition.results * (copies or 1)

    @property
    def reduced_axes(self) -> Shape:
        """Return the axes of the space that are reduced.

        That of a channel norm is (batch, groups, channels in one, the rest).
        """
        if self.definition.form == "channels":
            return (0, 2, 3) if self.op == "BatchNorm" else (2, 3)
        gives_scales = any(each.extent == "reduced" for each in self.definition.results)
        return (self.axis or ()) if self.definition.form in REDUCING_FORMS or gives_scales else ()


class Inferred(NamedTuple):
    call: Call  # with defaults filled in, and axes counted from the front
    outputs: tuple[Tensor, ...]
    space: Shape  # what the op loops over

    @property
    def fusible(self) -> bool:
        """Whether it can be a node of a `Fused` op."""
        return self.call.definition.form in FUSIBLE_FORMS

    @property
    def reduced_axes(self) -> Shape:
        return self.call.reduced_axes


@lru_cache(maxsize=4096)
def infer(call: Call, inputs: tuple[Tensor, ...]) -> Inferred:
    _check_usage(call, len(inputs))
    shapes = [tensor.shape for tensor in inputs]
    form = call.definition.form
    call, space = _SPACES.get(form, _computed)(call, shapes)
    for shape in (*shapes, space):
        if prod(filter(None, shape)) > MAX_ELEMENTS:
            problem = f"shape {list(shape)} is too large"
            raise InputError(problem, f"keep to {MAX_ELEMENTS} elements", "inputs")
    results = call.results
    dtypes = [_result_dtype(call, result, inputs) for result in results]
    if call.out_dtype is None:
        call = call._replace(out_dtype=dtypes[0])
    dtypes[0] = call.out_dtype or dtypes[0]
    sizes = [_result_shape(call, result, space) for result in results]
    if form == "channels":
        sizes[0] = shapes[0]
    return Inferred(call, tuple(map(Tensor, sizes, dtypes)), space)


def broadcast(shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    sizes = []
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(stretched := set(column) - {1}) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes[:8])
            fix = "from the last axis back, sizes must be equal or 1"
            raise InputError(f"shapes {listed} do not broadcast", fix, "inputs")
        sizes.append(stretched.pop() if stretched else 1)
    return tuple(reversed(sizes))


def promoted(dtypes: Sequence[str]) -> str:
    """The type that holds them all: floats before integers before bool, then the widest."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    if {"fp16", "bf16"} <= set(dtypes):
        dtypes = [*dtypes, "fp32"]
    return max(dtypes, key=lambda dtype: (is_float(dtype), dtype != "bool", dtype_bits(dtype)))


def resized(shape: Shape, axes: Sequence[int], size: int) -> Shape:
    return tuple([size if axis in axes else each for axis, each in enumerate(shape)])


@lru_cache(maxsize=1024)
def _check_usage(call: Call, count: int) -> None:
    definition = call.definition
    names = list(definition.parameters)
    required = sum(default is None for default in definition.parameters.values())
    if count < required or (count > len(names) and not definition.is_variadic):
        wanted = ", ".join(f"[{name}]" if i >= required else name for i, name in enumerate(names))
        fix = "give one or more" if definition.is_variadic else f"give the shapes of {wanted}"
        raise InputError(f"{call.op} cannot take {count} input{'s' * (count != 1)}", fix, "inputs")
    for name in ("axis", "keep_dims", "shape", "offsets", "perm", "groups"):
        if getattr(call, name) not in (None, False) and name not in _ATTRIBUTES[definition.form]:
            raise InputError(f"{call.op} has no {name}", "remove it", name)


def _axes(axes: Shape, rank: int, place: str = "axis") -> Shape:
    for axis in axes:
        if not -rank <= axis < rank:
            fix = f"give one from {-rank} to {rank - 1}" if rank else "give the input an axis"
            raise InputError(f"a tensor of rank {rank} has no axis {axis}", fix, place)
    counted = tuple(axis % rank for axis in axes)
    if len(set(counted)) < len(counted):
        raise InputError("an axis is named twice", "name each one once", place)
    return counted


def _one_axis(call: Call, rank: int) -> int:
    axes = _axes(call.axis or (-1,), rank)
    if len(axes) > 1:
        raise InputError(f"{call.op} works along one axis", "give a single number", "axis")
    return axes[0]


def _computed(call: Call, shapes: Sequence[Shape]) -> tuple[Call, Shape]:
    """Elementwise ops, reductions (by default over all axes) and softmax (over the last)."""
    space, form = broadcast(shapes), call.definition.form
    if form == "map":
        return call, space
    default = tuple(range(len(space))) if form == "reduce" else (-1,)
    return call._replace(axis=tuple(sorted(_axes(call.axis or default, len(space))))), space


def _norm(call: Call, shapes: Sequence[Shape]) -> tuple[Call, Shape]:
    """A single axis is the first of those normalised, as in the vendor's `begin_norm_axis`."""
    space = broadcast(shapes)
    gamma = shapes[list(call.definition.parameters).index("gamma")]
    if space != shapes[0]:
        problem = f"the other inputs would stretch the first to {list(space)}"
        raise InputError(problem, "give gamma the shape of the normalised axes", "inputs")
    leading_ones = next((axis for axis, size in enumerate(gamma) if size != 1), len(gamma))
    given = sorted(_axes(call.axis or (-max(len(gamma) - leading_ones, 1),), len(space)))
    axes = tuple(range(given[0], len(space)))
    if len(given) > 1 and tuple(given) != axes:
        raise InputError(f"{call.op} works over the last axes", "give the first of them", "axis")
    if prod(gamma) != prod(space[given[0] :]):
        problem = f"gamma {list(gamma)} does not match the axes from {given[0]} of {list(space)}"
        raise InputError(problem, "give gamma the shape of the normalised axes", "inputs")
    return call._replace(axis=axes), space


def _channels(call: Call, shapes: Sequence[Shape]) -> tuple[Call, Shape]:
    x, *weights = shapes
    if len(x) < 2 or any(prod(each) != x[1] for each in weights):
        problem = f"{call.op} takes x as (batch, channels, ...), and a gamma and beta per channel"
        raise InputError(problem, "put the channels on axis 1", "inputs")
    if call.op != "GroupNorm":
        if call.groups:
            raise InputError(f"{call.op} has no groups", "remove it, or use GroupNorm", "groups")
        return call, (x[0], x[1], 1, prod(x[2:]))
    groups = call.groups or gcd(x[1], _USUAL_GROUPS)
    if x[1] % groups:
        raise InputError(f"{x[1]} channels do not make {groups} groups", "give a divisor", "groups")
    return call._replace(groups=groups), (x[0], groups, x[1] // groups, prod(x[2:]))


def _halves(call: Call, shapes: Sequence[Shape]) -> tuple[Call, Shape]:
    rank = max(map(len, shapes))
    axis = _one_axis(call, rank)
    parts, halves = [], set()
    for name, given in zip(call.definition.parameters, shapes, strict=False):
        shape = (1,) * (rank - len(given)) + given
        is_optional_scalar = not given and call.definition.parameters[name] is not None
        if re.search(rf"\b{name}\[", call.definition.formula) and not is_optional_scalar:
            if shape[axis] % 2:
                problem = f"{call.op} cannot halve axis {axis} of {list(given)}"
                raise InputError(problem, "give it an even size", "inputs")
            shape = resized(shape, [axis], shape[axis] // 2)
            halves.add(shape[axis])
        parts.append(shape)
    if halves - {(space := broadcast(parts))[axis]}:
        fix = "give the halved inputs one size there, and the others half of it, or 1"
        raise InputError(f"the inputs of {call.op} disagree on axis {axis}", fix, "inputs")
    return call._replace(axis=(axis,)), space


def _dropout(call: Call, shapes: Sequence[Shape]) -> tuple[Call, Shape]:
    space, mask, *keep = shapes
    if 8 * prod(mask) < prod(space) or any(shape not in ((), (1,)) for shape in keep):
        problem = f"{call.op} takes x, a mask with a bit for each element, and a scalar"
        raise InputError(problem, f"give the mask {-(-prod(space) // 8)} bytes or more", "inputs")
    return call, broadcast([space, *keep])


def _target_shape(call: Call) -> Shape:
    if call.shape is None:
        raise InputError(f"{call.op} needs the shape of its output", "add it", "shape")
    return call.shape


def _expand(call: Call, shapes: Sequence[Shape]) -> tuple[Call, Shape]:
    if call.op == "Fill" and call.shape is None and shapes:
        raise InputError("the input of Fill is its value", "give the output as `shape`", "shape")
    shape = _target_shape(call)
    if broadcast([*shapes, shape]) != shape:
        problem = f"{list(shapes[0])} does not broadcast to {list(shape)}"
        raise InputError(problem, "give a shape that is at least as large", "shape")
    return call, shape


def _slice(call: Call, shapes: Sequence[Shape]) -> tuple[Call, Shape]:
    shape, whole = _target_shape(call), shapes[0]
    offsets = call.offsets or (0,) * len(whole)
    if not len(shape) == len(offsets) == len(whole) or any(
        start + size > limit for start, size, limit in zip(offsets, shape, whole, strict=True)
    ):
        problem = f"{list(shape)} at {list(offsets)} does not lie inside {list(whole)}"
        raise InputError(problem, "give a size and an offset that fit each axis", "shape")
    return call._replace(offsets=offsets), shape


def _concat(call: Call, shapes: Sequence[Shape]) -> tuple[Call, Shape]:
    axis = _one_axis(call, len(shapes[0]))
    if len({resized(shape, [axis], -1) for shape in shapes}) > 1:
        fix = "make the other axes equal, or name another axis"
        raise InputError(f"the shapes differ outside axis {axis}", fix, "inputs")
    length = sum(shape[axis] for shape in shapes)
    return call._replace(axis=(axis,)), resized(shapes[0], [axis], length)


def _split(call: Call, shapes: Sequence[Shape]) -> tuple[Call, Shape]:
    whole, groups = shapes[0], call.groups or 2
    axis = _one_axis(call, len(whole))
    if whole[axis] % groups or groups > MAX_VECTOR_INPUTS:
        problem = f"axis {axis} of {list(whole)} cannot be split into {groups} equal pieces"
        fix = f"give a divisor up to {MAX_VECTOR_INPUTS}, or a Slice for each piece"
        raise InputError(problem, fix, "groups")
    return call._replace(axis=(axis,), groups=groups), resized(whole, [axis], whole[axis] // groups)


def _transpose(call: Call, shapes: Sequence[Shape]) -> tuple[Call, Shape]:
    rank = len(shapes[0])
    perm = _axes(call.perm or tuple(reversed(range(rank))), rank, "perm")
    if len(perm) != rank:
        raise InputError("an axis is left out", f"list all {rank}", "perm")
    return call._replace(perm=perm), tuple(shapes[0][axis] for axis in perm)


_SPACES = {
    "dropout": _dropout,
    "norm": _norm,
    "channels": _channels,
    "halves": _halves,
    "expand": _expand,
    "slice": _slice,
    "concat": _concat,
    "split": _split,
    "transpose": _transpose,
}


def _result_dtype(call: Call, result: Result, inputs: Sequence[Tensor]) -> str:
    names = list(call.definition.parameters)
    if result.dtype:
        return inputs[names.index(result.dtype)].dtype if result.dtype in names else result.dtype
    if call.op == "Cast":
        return "fp16" if inputs[0].dtype == "fp32" else "fp32"
    # As in PyTorch, a scalar does not widen a tensor.
    dtypes = [tensor.dtype for tensor in inputs if tensor.shape and tensor.dtype != "bool"]
    return promoted(dtypes or [tensor.dtype for tensor in inputs] or ["fp32"])


def _result_shape(call: Call, result: Result, space: Shape) -> Shape:
    axes = call.reduced_axes or call.axis or ()
    if result.extent == "across":
        return tuple(space[axis] for axis in axes)
    if result.extent == "stat" or call.keep_dims:
        return resized(space, axes, 1)
    if result.extent == "reduced":
        return tuple(size for axis, size in enumerate(space) if axis not in axes)
    if call.definition.form == "halves" and f"{result.name} = (" in call.definition.formula:
        return resized(space, axes, 2 * space[axes[0]])
    return space
