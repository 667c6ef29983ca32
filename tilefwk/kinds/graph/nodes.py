"""What one node means: a vector op, a matmul, attention or a view, checked against its inputs."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any

from tilefwk.base.errors import InputError, suggest
from tilefwk.base.limits import MAX_ELEMENTS, MAX_RANK, MAX_VECTOR_INPUTS
from tilefwk.kinds.graph.dataflow import Operation, Value
from tilefwk.kinds.record import Op, Tensor, suggest_key

MATMUL, ATTENTION, RESHAPE = "MatMul", "Attention", "Reshape"
VIEWS = (RESHAPE, "Squeeze", "Unsqueeze")

_SPELLINGS = {
    MATMUL: (
        *("MatMulV2", "MatMulV3", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"),
        *("QuantBatchMatmulV3", "GroupedMatmul", "Mm", "Bmm"),
    ),
    ATTENTION: (
        *("FusedInferAttentionScore", "PromptFlashAttention", "IncreFlashAttention"),
        *("FlashAttention", "ScaledDotProductAttention"),
    ),
    RESHAPE: ("View",),
    "Squeeze": (),
    "Unsqueeze": ("ExpandDims",),
}
_NAMES = {each.lower(): name for name, others in _SPELLINGS.items() for each in (name, *others)}
_MATMUL_KEYS = ("trans_a", "trans_b", "out_dtype", "weight_format", "group_tokens", "operator")
_ATTENTION_KEYS = (
    *("layout", "q_lens", "kv_lens", "sparse_mode", "pre_token", "next_token"),
    *("page_size", "training", "operator"),
)
_ATTENTION_LAYOUTS = ("BSND", "BNSD", "TND")  # those whose shapes show the heads


def node_op_name(spelling: str) -> str:
    # Imported here and below, since workloads without a graph import this module too.
    from tilefwk.kinds.vector import OPS, find_op

    if name := _NAMES.get(spelling.strip().replace("_", "").lower()) or find_op(spelling):
        return name
    raise InputError(f"unknown op {spelling[:60]!r}", suggest(spelling, (*OPS, *_SPELLINGS)), "op")


def make_operation(
    position: int, name: str, attributes: Mapping[str, Any], inputs: Sequence[Value]
) -> Operation:
    """`attributes["op"]` is a name from `node_op_name`, and no view."""
    from tilefwk.kinds.vector import infer_op

    op, tensors = attributes["op"], [value.tensor for value in inputs]
    given = {key: value for key, value in attributes.items() if key != "op"}
    inferred = cube_op = None
    if op in (MATMUL, ATTENTION):
        keys, build = (_MATMUL_KEYS, _matmul) if op == MATMUL else (_ATTENTION_KEYS, _attention)
        _check_keys(op, given, keys)
        cube_op, output = build(given, tensors)
        results: Sequence[Tensor] = (output,)
        settled = {"op": op, **cube_op.model_dump(include=set(keys))}
    else:
        if len(inputs) > MAX_VECTOR_INPUTS:
            raise InputError(f"{len(inputs)} inputs", f"keep to {MAX_VECTOR_INPUTS}", "inputs")
        inferred = infer_op(attributes, tensors)
        results, settled = inferred.outputs, inferred.call._asdict()
    settled = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in settled.items()
        if value not in (None, "")
    }
    outputs = tuple(Value((position, which), tensor) for which, tensor in enumerate(results))
    return Operation(name, settled, tuple(inputs), outputs, inferred, cube_op)


def make_view(attributes: Mapping[str, Any], inputs: Sequence[Value]) -> Value:
    op = attributes["op"]
    key = "shape" if op == RESHAPE else "axis"
    _check_keys(op, attributes.keys() - {"op"}, (key,))
    _check_count(op, len(inputs), 1, "one input")
    numbers = attributes.get(key)
    numbers = numbers if isinstance(numbers, list | tuple) else [numbers]
    if len(numbers) > MAX_RANK or any(type(each) is not int for each in numbers):
        raise InputError(f"{op} needs its {key}", f"give up to {MAX_RANK} whole numbers", key)
    buffer, tensor = inputs[0]
    shape = _reshaped(tensor, numbers) if op == RESHAPE else _with_ones(op, tensor, numbers)
    return Value(buffer, Tensor(shape, tensor.dtype))


def _reshaped(tensor: Tensor, sizes: Sequence[int]) -> tuple[int, ...]:
    known = prod(size for size in sizes if size != -1)
    if list(sizes).count(-1) == 1 and known:
        sizes = [tensor.elements // known if size == -1 else size for size in sizes]
    if prod(sizes) != tensor.elements or not all(0 <= size <= MAX_ELEMENTS for size in sizes):
        fix = f"give sizes that multiply to {tensor.elements}; one may be -1"
        raise InputError(f"{list(tensor.shape)} cannot take this shape", fix, "shape")
    return tuple(sizes)


def _with_ones(op: str, tensor: Tensor, axes: Sequence[int]) -> tuple[int, ...]:
    """The shape with axes of size 1 taken out, or put in."""
    shape = list(tensor.shape)
    rank = len(shape) + (0 if op == "Squeeze" else len(axes))
    chosen = {axis % rank for axis in axes if -rank <= axis < rank}
    if len(chosen) < len(axes) or rank > MAX_RANK:
        fix = f"name each once, from {-rank} to {rank - 1}, for a rank of at most {MAX_RANK}"
        raise InputError(f"these axes do not suit {shape}", fix, "axis")
    if op == "Unsqueeze":
        return tuple(1 if axis in chosen else shape.pop(0) for axis in range(rank))
    if any(shape[axis] != 1 for axis in chosen):
        raise InputError(f"these axes of {shape} are not 1", "name axes of size 1", "axis")
    return tuple(size for axis, size in enumerate(shape) if axis not in chosen)


def _matmul(given: Mapping[str, Any], tensors: Sequence[Tensor]) -> tuple[Op, Tensor]:
    from tilefwk.kinds.matmul import MatmulOp

    if len(tensors) < 2 or min(len(each.shape) for each in tensors[:2]) < 2:
        raise InputError("a matmul needs two matrices", "give A and B, of rank 2 or more", "inputs")
    a, b, *columns = tensors
    m, k = a.shape[:-3:-1] if given.get("trans_a") else a.shape[-2:]
    k_of_b, n = b.shape[:-3:-1] if given.get("trans_b") else b.shape[-2:]
    mismatch = f"{list(a.shape)} cannot be multiplied by {list(b.shape)}"
    if k != k_of_b:
        raise InputError(
            f"{mismatch}: k is {k} and {k_of_b}", "check trans_a and trans_b", "inputs"
        )
    stack_a, stack_b = a.shape[:-2], b.shape[:-2]
    if given.get("group_tokens") is not None:
        stack_b = ()
    stack = max(stack_a, stack_b, key=lambda each: (prod(each) != 1, len(each)))
    sizes: dict[str, Any] = {"m": m, "n": n, "k": k, "batch": prod(stack)}
    if prod(stack_b) == 1 and not given.get("trans_a"):
        sizes |= {"m": prod(stack) * m, "batch": 1}
    elif 1 in (prod(stack_a), prod(stack_b)):
        sizes["shared"] = "b" if prod(stack_b) == 1 else "a"
    elif stack_a != stack_b:
        raise InputError(mismatch, "give both the same batch axes, or one of them none", "inputs")
    fields = {**given, **sizes, "dtype": [a.dtype, b.dtype]}
    op = MatmulOp.parse(fields)
    if len(columns) > op.scaled:
        op = MatmulOp.parse(fields | {"bias": True})
    wanted = "A, B, a scale and perhaps a bias" if op.scaled else "A, B and perhaps a bias"
    _check_count(MATMUL, len(columns), len(op.column_inputs), wanted)
    for have, want in zip((b, *columns), (op.b, *op.column_inputs), strict=True):
        if have.elements != want.elements or have.shape[-1:] not in (want.shape[-1:], ()):
            problem = f"an input has shape {list(have.shape)}"
            raise InputError(problem, f"give it {list(want.shape)}", "inputs")
    stack = (1,) * (max(len(stack_a), len(stack_b)) - len(stack)) + stack
    return op, Tensor((*stack, m, n), op.out_dtype)


def _attention(given: Mapping[str, Any], tensors: Sequence[Tensor]) -> tuple[Op, Tensor]:
    from tilefwk.kinds.attention import AttentionOp

    _check_count(ATTENTION, len(tensors), 3, "q, k and v")
    layout = str(given.get("layout", "BSND")).strip().upper()
    if layout not in _ATTENTION_LAYOUTS:
        fix = f"reshape to one of {', '.join(_ATTENTION_LAYOUTS)}"
        raise InputError(f"a node cannot have layout {layout[:40]!r}", fix, "layout")
    shapes = " and ".join(str(list(each.shape)) for each in tensors)
    if any(len(each.shape) != len(layout) for each in tensors):
        fix = f"reshape each to {len(layout)} axes"
        raise InputError(f"{shapes} are not in layout {layout}", fix, "inputs")
    q, k, v = (dict(zip(layout.replace("T", "S"), each.shape, strict=True)) for each in tensors)
    if k | {"D": 0} != v | {"D": 0} or (q["D"], q.get("B")) != (k["D"], k.get("B")):
        fix = "give q and k one batch and head size, and v the shape of k up to its head size"
        raise InputError(f"{shapes} do not go together", fix, "inputs")
    if len({each.dtype for each in tensors}) > 1:
        raise InputError("q, k and v differ in dtype", "cast them to one", "inputs")
    fields = {"q_lens": q["S"], "kv_lens": k["S"], **given, "dtype": tensors[0].dtype}
    fields |= {"q_heads": q["N"], "kv_heads": k["N"], "head_dim": q["D"], "head_dim_v": v["D"]}
    if "B" in q:
        fields["batch"] = q["B"]
    elif type(length := fields["q_lens"]) is int and 0 < length <= q["S"]:
        fields["batch"] = q["S"] // length  # as many equal requests as fill the tensor
    op = AttentionOp.parse(fields)
    for key, lengths, size in (
        ("q_lens", op.query_lengths, q["S"]),
        ("kv_lens", op.key_lengths, k["S"]),
    ):
        if sum(lengths) != size if op.is_packed else max(lengths) > size:
            fix = f"make them add up to {size}" if op.is_packed else f"keep each within {size}"
            raise InputError("the lengths do not fit the tensor", fix, key)
    return op, Tensor((*tensors[0].shape[:-1], v["D"]), tensors[0].dtype)


def _check_keys(op: str, given: Collection[str], known: Sequence[str]) -> None:
    for key in sorted(given):
        if key not in known:
            raise InputError(f"{op} has no key {key[:60]!r}", suggest_key(key, known), key[:60])


def _check_count(op: str, count: int, wanted: int, description: str) -> None:
    if count != wanted:
        raise InputError(f"{op} cannot take these inputs", f"give {description}", "inputs")
