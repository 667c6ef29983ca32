"""Private copies of the tensors that a launch writes, and how two configs' results differ.

Trials never touch the caller's memory, which another thread may be using. Results are kept on the
host, since a server leaves little room on its device.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

# Allowed difference, as a share of the value plus a typical one: a few roundings of the type, and
# for the wide types another order of a long sum.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
_TOLERANCE_OF_8_BITS = 0.15
_MOST_ROUNDED_SHARE = 0.02  # of quantised values, which may lie on the other side of an edge
_SMALL_BYTES = 64 * 2**20  # of a larger storage, only a tensor's own part is copied
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_CHUNK_ELEMENTS = 2**22
_MARK = 101  # every type holds it, and few results are this

Result: TypeAlias = list[Any]
"""The values of each region after a launch, on the host."""


def tensors_in(value: Any) -> Iterator[Any]:
    """Yields an argument's tensors. It may be a tuple, or one of Triton's wrappers around one."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        yield from (tensor for each in value for tensor in tensors_in(each))
    elif isinstance(getattr(value, "base", None), torch.Tensor):
        yield value.base


def span_elements(shape: Collection[int], strides: Collection[int]) -> int:
    """Returns the count of elements from a tensor's first to its last."""
    steps = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in steps)


def only_bits(tensor: Any) -> int | None:
    """Returns the bits that all elements share, or None if they differ. It makes no copy."""
    if not tensor.numel():
        return 0
    bits = _alias(tensor).view(_INTEGERS[tensor.element_size()])
    with suppress(RuntimeError):  # a device may lack these for some integers
        return least if (least := int(bits.amin())) == int(bits.amax()) else None
    return None


@dataclass
class _Region:
    name: str
    memory: Any
    start: Any  # what each launch starts from


class Copies:
    """`arguments` are a launch's, with memory of their own for those that are `written`."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        written: Collection[str],
        randomised: Collection[str] = (),
    ) -> None:
        """The `randomised` arguments get random values, unless they are large."""
        sharing: dict[Any, list[tuple[str, Any]]] = defaultdict(list)
        for name, value in arguments.items():
            for tensor in tensors_in(value):
                if tensor.numel() and not tensor.is_meta:
                    storage = tensor.device, tensor.untyped_storage().data_ptr()
                    sharing[storage].append((name, tensor))
        self._twins: dict[int, Any] = {}  # by the id of the caller's tensor
        self._users: list[list[tuple[str, Any]]] = []  # of each copied storage
        self._regions: list[_Region] = []
        for users in sharing.values():
            is_small = users[0][1].untyped_storage().nbytes() <= _SMALL_BYTES
            self._copy(users, written, randomised if is_small else (), is_small)
        self.arguments = {name: self._twin(value) for name, value in arguments.items()}

    def reset(self) -> None:
        for region in self._regions:
            region.memory.copy_(region.start.view(torch.uint8))

    def result(self) -> Result:
        return [_on_host(each.memory).view(each.start.dtype) for each in self._regions]

    def mark(self, outputs: Collection[str]) -> None:
        """Overwrites outputs that are never read, so that what a config leaves unwritten shows."""
        self.reset()
        for users in self._users:
            others = [tensor for name, tensor in users if name not in outputs]
            for name, tensor in users:
                # The caller may pass the same memory as an input too.
                if name in outputs and not any(_overlap(tensor, each) for each in others):
                    tensor.fill_(_MARK)
        for region, now in zip(self._regions, self.result(), strict=True):
            region.start = now

    def written(self, result: Result) -> Iterator[Any]:
        """Yields, for each region, a mask of the elements that a launch has changed."""
        for region, values in zip(self._regions, result, strict=True):
            bits = _INTEGERS[values.element_size()]
            yield values.view(bits) != region.start.view(bits)

    def has_written(self, result: Result) -> bool:
        return any(bool(mask.any()) for mask in self.written(result))

    def has_values(self, result: Result) -> bool:
        """Tells whether a launch wrote anything but zeros, infinities and NaNs."""
        values = (
            each[mask].double() for each, mask in zip(result, self.written(result), strict=True)
        )
        return any(bool((each.isfinite() & (each != 0)).any()) for each in values)

    def omits(self, ours: Result, theirs: Result) -> bool:
        """Tells whether our launch leaves unwritten what theirs writes."""
        pairs = list(zip(self.written(ours), self.written(theirs), strict=True))
        omitted = sum(int((other & ~own).sum()) for own, other in pairs)
        added = sum(int((own & ~other).sum()) for own, other in pairs)
        return omitted > 2 * added  # a value that equals the old one by chance looks unwritten

    def difference(self, ours: Result, theirs: Result, may_round: bool) -> str | None:
        """Says where two results differ. With `may_round`, narrow integers may be quantised."""
        for region, *sides in zip(self._regions, ours, theirs, strict=True):
            if found := _difference(sides[0], sides[1], region.start, may_round):
                return f"{region.name} differs in {found}"
        return None

    def _copy(
        self,
        users: list[tuple[str, Any]],
        written: Collection[str],
        randomised: Collection[str],
        is_small: bool,
    ) -> None:
        """Copies one storage at its full size, since a kernel may write outside its view."""
        if not (changed := [each for name, each in users if name in written or name in randomised]):
            return
        storage = changed[0].untyped_storage()
        theirs = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        ours = theirs.clone() if is_small else torch.empty_like(theirs)
        users = [(n, t) for n, t in users if is_small or any(_overlap(t, each) for each in changed)]
        self._users.append([(name, _alias(each, ours)) for name, each in users])
        for (_, tensor), (_, twin) in zip(users, self._users[-1], strict=True):
            self._twins[id(tensor)], span = twin, slice(*_span_bytes(tensor))
            ours[span] = theirs[span]
        for name, tensor in users:
            if name in randomised and tensor.is_floating_point():
                values = ours[slice(*_span_bytes(tensor))].view(tensor.dtype)
                seeded = torch.Generator().manual_seed(len(self._twins) + tensor.storage_offset())
                # They are positive, since a kernel may take their root or divide by them.
                values.copy_(0.5 + torch.rand(len(values), generator=seeded, device="cpu"))
        outputs = [(name, tensor) for name, tensor in users if name in written]
        is_whole = is_small and len({tensor.dtype for _, tensor in users}) == 1
        for name, tensor in outputs[:1] if is_whole else outputs:
            whole = 0, len(ours) - len(ours) % tensor.element_size()
            memory = ours[slice(*(whole if is_whole else _span_bytes(tensor)))]
            name = "/".join(dict(outputs)) if is_whole else name
            self._regions.append(_Region(name, memory, _on_host(memory).view(tensor.dtype)))

    def _twin(self, value: Any) -> Any:
        if not any(id(each) in self._twins for each in tensors_in(value)):
            return value
        if isinstance(value, torch.Tensor):
            return self._twins[id(value)]
        if isinstance(value, tuple | list):
            return getattr(value, "_make", type(value))(map(self._twin, value))
        wrapper = copy.copy(value)
        wrapper.base = self._twin(value.base)
        return wrapper


def _span_bytes(tensor: Any) -> tuple[int, int]:
    first, size = tensor.storage_offset(), tensor.element_size()
    return first * size, (first + span_elements(tensor.shape, tensor.stride())) * size


def _overlap(tensor: Any, other: Any) -> bool:
    (first, end), (other_first, other_end) = _span_bytes(tensor), _span_bytes(other)
    return other_first < end and first < other_end


def _alias(tensor: Any, memory: Any = None) -> Any:
    """Returns the same view, of other `memory` if given, out of the sight of autograd."""
    blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return blank.set_((tensor if memory is None else memory).untyped_storage(), *layout)


def _on_host(tensor: Any) -> Any:
    return tensor.to("cpu", copy=True)


def _difference(ours: Any, theirs: Any, start: Any, may_round: bool) -> str | None:
    wrong = rounded = changed = 0
    example = ""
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
            if may_round and ours.dtype in (torch.int8, torch.uint8, torch.int16):
                rounded += int(((got.int() - wanted.int()).abs() == 1).sum())
                changed += int((wanted != before).sum())
        wrong += int(differs.sum())
        if wrong and not example:
            at = differs.nonzero()[0].item()
            example = f"{got[at].item():.6g} against {wanted[at].item():.6g}"
    if wrong == rounded <= _MOST_ROUNDED_SHARE * changed:
        return None
    return f"{wrong:,} of {len(ours):,} values, first {example}"
