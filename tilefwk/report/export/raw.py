"""One kernel's tiling struct: as bytes, and as the record of AutoFuse's config file."""

import struct
from contextlib import suppress

from tilefwk.base.errors import InputError, suggest
from tilefwk.kinds.protocols import TilingBytes
from tilefwk.serving.plans.kernel import KernelPlan

_FINAL = "1"  # the config file's first line: tuning is over, so the record may be kept in memory
_NS_PER_US = 1000
_WORD = struct.Struct("<I")


def tiling_bytes(plan: KernelPlan, layout: str | None = None) -> bytes:
    """`layout` lists the 32-bit words of the user's own struct, each a field's name or a number."""
    if layout is None:
        return plan.launch.tiling_data
    fields = _fields(plan)
    return b"".join(_word(item.strip(), fields) for item in layout.split(","))


def autofuse_config(plan: KernelPlan, layout: str | None = None) -> str:
    """The time is in nanoseconds, as the vendor's own records are inferred to be."""
    words = (str(word) for (word,) in struct.iter_unpack("<i", tiling_bytes(plan, layout)))
    return f"{_FINAL}\n{' '.join(words)} # {plan.time_us * _NS_PER_US:.6g}\n"


def _fields(plan: KernelPlan) -> dict[str, int]:
    launch = plan.launch
    fields = {name: value for name, value in plan.tiling.items() if isinstance(value, int)}
    if isinstance(plan.template, TilingBytes):
        fields |= plan.template.struct_fields(launch)
    shared = ("block_dim", "tiling_key", "workspace_bytes")
    return {name: getattr(launch, name) for name in shared} | fields


def _word(item: str, fields: dict[str, int]) -> bytes:
    value = fields.get(item)
    if value is None:
        with suppress(ValueError):
            value = int(item)
    if value is None:
        raise InputError(f"{item[:60]!r} is no field or number", suggest(item, fields), "--layout")
    if not -(2**31) <= value < 2**32:
        fix = "give its low and its high word as numbers"
        raise InputError(f"{item[:60]} does not fit 32 bits", fix, "--layout")
    return _WORD.pack(value % 2**32)
