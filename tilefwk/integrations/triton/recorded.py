"""A launch as plain data for the queue of misses, and the launch that is rebuilt from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from tilefwk.base.errors import InputError
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.buffers import span_elements, tensors_in
from tilefwk.integrations.triton.launch import OF_THE_CALL, TritonLaunch
from tilefwk.integrations.triton.source import is_triton, plain_value, python_function

_ALIGNMENT_BYTES = 512  # kept, since Triton specialises a kernel on its pointers' alignment


@dataclass(frozen=True)
class _Unrecorded:
    """Stands for an argument that is no plain data, until `inputs` replaces it."""

    type_name: str


def record_of(launch: TritonLaunch, configs: Sequence[Any]) -> dict[str, Any]:
    """Returns a launch without its tensors' values. A grid is code, so each config's is listed."""
    grids = [launch.grid(config) for config in configs]
    return {"values": _recorded_values(launch), "positional": len(launch.args), "grids": grids}


def sizes_digest(launch: TritonLaunch) -> str:
    """Tells apart launches of one key whose times cannot be compared."""
    tensors = tensors_in(list(launch.arguments.values()))
    numbers = {name: each for name, each in launch.arguments.items() if type(each) is int}
    return digest(canonical_json([sorted(list(each.shape) for each in tensors), numbers]))


@torch.inference_mode(False)  # type: ignore[untyped-decorator]
def rebuilt_launch(
    tuner: Any, record: Mapping[str, Any], functions: Mapping[str, Any]
) -> tuple[TritonLaunch, list[str]]:
    """Returns a launch on random floats, and the arguments whose integers are still made up.

    `functions` are the jitted ones at hand, by their plain value.
    """
    storages: dict[int, Any] = {}
    values = {name: _rebuilt(each, storages, functions) for name, each in record["values"].items()}
    made = {id(each): (each, each._version) for each in tensors_in(list(values.values()))}
    if tuner.inputs:
        values |= tuner.inputs(values) or {}
    for name, value in values.items():
        if isinstance(value, _Unrecorded):
            problem = f"the argument {name}, a {value.type_name}, cannot be rebuilt"
            raise InputError(problem, "let the decorator's `inputs` give it")
    # Outside inference mode torch counts a tensor's changes, which shows what `inputs` has filled.
    untouched = {at for at, (each, version) in made.items() if each._version == version}
    made_up = [
        name
        for name, value in values.items()
        if any(id(each) in untouched and not each.is_floating_point() for each in tensors_in(value))
    ]
    args = tuple(values.pop(name) for name in tuner.arg_names[: record["positional"]])
    return TritonLaunch(tuner.fn, args, values | {"grid": None, "warmup": False}), made_up


def _recorded_values(launch: TritonLaunch) -> dict[str, Any]:
    values = {name: each for name, each in launch.arguments.items() if name not in OF_THE_CALL}
    extents: dict[int, tuple[int, int]] = {}  # by storage: the bytes that its tensors cover
    for tensor in tensors_in(list(values.values())):
        first, size = _offset_bytes(tensor), tensor.element_size()
        # With one more row, since made-up indices are 0 and 1.
        end = first + size * (span_elements(tensor.shape, tensor.stride()) + _row(tensor))
        least, most = extents.get(_storage(tensor), (first, end))
        extents[_storage(tensor)] = min(least, first - first % _ALIGNMENT_BYTES), max(most, end)
    return {name: _recorded(value, extents) for name, value in values.items()}


def _recorded(value: Any, extents: dict[int, tuple[int, int]]) -> Any:
    if isinstance(value, torch.Tensor):
        least, most = extents[_storage(value)]
        return {
            "shape": list(value.shape),
            "strides": list(value.stride()),
            "dtype": str(value.dtype).removeprefix("torch."),
            "device": value.device.type,
            "storage": list(extents).index(_storage(value)),
            "storage_bytes": most - least,
            "offset": (_offset_bytes(value) - least) // value.element_size(),
        }
    if is_triton(value, "constexpr"):
        return _recorded(value.value, extents)
    if type(value) in (tuple, list):
        return [_recorded(each, extents) for each in value]
    if is_triton(value, "dtype"):
        return {"triton_dtype": value.name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if python_function(value):
        return {"function": plain_value(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    return {"type": type(value).__name__}


def _rebuilt(record: Any, storages: dict[int, Any], functions: Mapping[str, Any]) -> Any:
    match record:
        case list():
            return tuple(_rebuilt(each, storages, functions) for each in record)
        case {"shape": _}:
            return _random_tensor(record, storages)
        case {"triton_dtype": name}:
            return tl.dtype(name)
        case {"float": text}:
            return float(text)
        case {"function": name}:
            return functions.get(name) or _Unrecorded("function")
        case {"type": name}:
            return _Unrecorded(name)
    return record


def _random_tensor(record: Mapping[str, Any], storages: dict[int, Any]) -> Any:
    """Rebuilds a tensor in the memory that it shared. Integers may be indices, so are 0 or 1."""
    dtype, device = vars(torch)[record["dtype"]], record["device"]
    if record["storage"] not in storages:
        memory = torch.zeros(record["storage_bytes"], dtype=torch.uint8, device=device)
        storages[record["storage"]] = memory.untyped_storage()
    storage, offset = storages[record["storage"]], record["offset"]
    count = span_elements(record["shape"], record["strides"])
    seeded = {"generator": torch.Generator().manual_seed(64 * record["storage"] + offset)}
    seeded["device"] = "cpu"
    is_float = dtype.is_floating_point
    values = torch.randn(count, **seeded) if is_float else torch.randint(2, (count,), **seeded)
    tensor = torch.empty(0, dtype=dtype, device=device)
    tensor.set_(storage, offset, (count,), (1,)).copy_(values)
    return tensor.set_(storage, offset, record["shape"], record["strides"])


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _offset_bytes(tensor: Any) -> int:
    return int(tensor.storage_offset() * tensor.element_size())


def _row(tensor: Any) -> int:
    return int(max(tensor.stride(), default=1))
