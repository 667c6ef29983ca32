"""The memory of a launch's tensors: saved, put back, and compared between configs.

Copies are kept on the host, since a server leaves little room on its device.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

# Allowed difference, as a share of the value plus a typical one: a few roundings of the type, and
# for the wide types another order of a long sum. Integers must be equal.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
_TOLERANCE_OF_8_BITS = 0.15
_LARGEST_WHOLE_STORAGE_BYTES = 64 * 2**20  # of a larger one, only the tensor's own part counts
_CHUNK_ELEMENTS = 2**22
_MARK = 101  # every type holds it, and few results are this

Changes: TypeAlias = dict[int, Any]
"""The bytes of each region that a launch has changed, by the region's position."""


def tensors_in(value: Any) -> Iterator[Any]:
    """An argument may be a tuple, or one of Triton's wrappers around a tensor."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        yield from (tensor for each in value for tensor in tensors_in(each))
    elif isinstance(getattr(value, "base", None), torch.Tensor):
        yield value.base


def span_elements(shape: Collection[int], strides: Collection[int]) -> int:
    """From a tensor's first element to its last."""
    steps = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in steps)


@dataclass
class _Region:
    name: str
    dtype: Any
    memory: Any  # the caller's own bytes
    original: Any
    start: Any  # what each comparison starts from


class Buffers:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._sharing: dict[Any, list[tuple[str, Any]]] = defaultdict(list)
        for name, value in arguments.items():
            for tensor in tensors_in(value):
                if tensor.numel() and not tensor.is_meta:
                    storage = tensor.device, tensor.untyped_storage().data_ptr()
                    self._sharing[storage].append((name, tensor))
        self._regions = [each for users in self._sharing.values() for each in _regions(users)]

    def reset(self) -> None:
        for region in self._regions:
            region.memory.copy_(region.start)

    def restore(self) -> None:
        """As the caller passed them."""
        for region in self._regions:
            region.memory.copy_(region.original)

    def changes(self) -> Changes:
        copies = enumerate(_on_host(region.memory) for region in self._regions)
        return {at: each for at, each in copies if not each.equal(self._regions[at].start)}

    def mark_outputs(
        self, names: Collection[str], changes: Changes, *, only_unchanged: bool
    ) -> bool:
        """Overwrites outputs that may hold an earlier result, on which a short block would pass.

        One that a launch has changed is left alone if it was filled on purpose, with one value,
        or under `only_unchanged`. Gives whether any was marked.
        """
        self.reset()
        changed = {self._regions[at].name for at in changes}
        marked = False
        for users in self._sharing.values():
            for name, tensor in users:
                if name not in names or _is_read(tensor, users, names):
                    continue
                if changed.isdisjoint(each for each, _ in users) or not (
                    only_unchanged or _is_filled(tensor)
                ):
                    _alias(tensor).fill_(_MARK)
                    marked = True
        for region in self._regions if marked else ():
            if not (now := _on_host(region.memory)).equal(region.start):
                region.start = now
        return marked

    def difference(self, ours: Changes, theirs: Changes) -> str | None:
        """Where a launch's results are not those of another; None if they agree."""
        for at in sorted(ours.keys() | theirs.keys()):
            region = self._regions[at]
            sides = (ours.get(at, region.start), theirs.get(at, region.start), region.start)
            if found := _difference(*(each.view(region.dtype) for each in sides)):
                return f"{region.name} differs in {found}"
        return None


def _regions(users: list[tuple[str, Any]]) -> Iterator[_Region]:
    """A whole storage where that can be, since a kernel may write outside the view that it got."""
    storage = users[0][1].untyped_storage()
    memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    is_whole = len({tensor.dtype for _, tensor in users}) == 1
    is_whole &= len(memory) <= _LARGEST_WHOLE_STORAGE_BYTES
    names = "/".join(dict.fromkeys(name for name, _ in users))
    for name, tensor in users[:1] if is_whole else users:
        size = tensor.element_size()
        first, end = (0, len(memory) // size) if is_whole else _span(tensor)
        saved = _on_host(own := memory[first * size : end * size])
        yield _Region(names if is_whole else name, tensor.dtype, own, saved, saved)


def _span(tensor: Any) -> tuple[int, int]:
    first = tensor.storage_offset()
    return first, first + span_elements(tensor.shape, tensor.stride())


def _is_read(tensor: Any, users: list[tuple[str, Any]], write_only: Collection[str]) -> bool:
    """The caller may pass the same memory as an input too."""

    def span_bytes(each: Any) -> list[int]:
        return [place * each.element_size() for place in _span(each)]

    first, end = span_bytes(tensor)
    others = (span_bytes(each) for name, each in users if name not in write_only)
    return any(other_first < end and first < other_end for other_first, other_end in others)


def _alias(tensor: Any) -> Any:
    """The same elements, out of the sight of autograd and of inference mode."""
    blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return blank.set_(tensor.untyped_storage(), *layout)


def _is_filled(tensor: Any) -> bool:
    elements = _on_host(_alias(tensor)).reshape(-1).view(torch.uint8)
    elements = elements.reshape(tensor.numel(), -1)
    return bool((elements == elements[0]).all())


def _on_host(tensor: Any) -> Any:
    return tensor.to("cpu", copy=True)


def _difference(ours: Any, theirs: Any, start: Any) -> str | None:
    wrong, example = 0, ""
    tolerance = _TOLERANCES.get(str(ours.dtype).removeprefix("torch."), _TOLERANCE_OF_8_BITS)
    for got, wanted, before in zip(
        *(each.split(_CHUNK_ELEMENTS) for each in (ours, theirs, start)), strict=True
    ):
        if ours.dtype.is_floating_point:
            got, wanted = got.double(), wanted.double()
            written = wanted[(wanted != before.double()) & wanted.isfinite() & (wanted != 0)]
            # A median, since a mask's huge values would hide every error.
            typical = written.abs().median().item() if len(written) else 0.0
            floor = max(typical, torch.finfo(ours.dtype).smallest_normal)
            differs = ~torch.isclose(got, wanted, tolerance, tolerance * floor, equal_nan=True)
        else:
            differs = got != wanted
        wrong += int(differs.sum())
        if wrong and not example:
            at = differs.nonzero()[0].item()
            example = f"{got[at].item():.6g} against {wanted[at].item():.6g}"
    return f"{wrong:,} of {len(ours):,} values, first {example}" if wrong else None
