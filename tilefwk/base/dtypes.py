"""Element types: one canonical name each, their widths, and the spellings that people use."""

from tilefwk.base.errors import InputError, suggest

# canonical name: (bits, other spellings in CANN, PyTorch and NumPy)
_TYPES: dict[str, tuple[int, tuple[str, ...]]] = {
    "fp16": (16, ("float16", "half", "f16")),
    "bf16": (16, ("bfloat16",)),
    "fp32": (32, ("float32", "float", "single", "f32")),
    "fp64": (64, ("float64", "double", "f64")),
    "fp8": (8, ("float8", "float8_e4m3fn", "float8_e4m3", "float8_e5m2", "hifloat8")),
    "int4": (4, ()),
    "int8": (8, ("i8", "qint8")),
    "uint8": (8, ("u8", "quint8")),
    "int16": (16, ("short", "i16")),
    "uint16": (16, ()),
    "int32": (32, ("int", "i32")),
    "uint32": (32, ()),
    "int64": (64, ("long", "i64")),
    "uint64": (64, ()),
    "bool": (8, ("bool_", "boolean")),
}
_SPELLINGS = {other: name for name, (_, others) in _TYPES.items() for other in (name, *others)}
_PREFIXES = ("torch.", "numpy.", "np.", "mindspore.", "ge::", "dt_", "acl_")


def parse_dtype(spelling: object) -> str:
    """The canonical name of `DT_BF16`, `torch.bfloat16`, `np.float32` and the like."""
    word = str(spelling.__name__ if isinstance(spelling, type) else spelling).strip().lower()
    for prefix in _PREFIXES:
        word = word.removeprefix(prefix)
    if word not in _SPELLINGS:
        raise InputError(f"unknown dtype {str(spelling)[:40]!r}", suggest(word, _SPELLINGS))
    return _SPELLINGS[word]


def dtype_bits(dtype: str) -> int:
    return _TYPES[dtype][0]


def dtype_bytes(dtype: str, elements: int = 1) -> int:
    """The bytes that `elements` values take, rounded up for int4."""
    return (elements * _TYPES[dtype][0] + 7) // 8


def is_float(dtype: str) -> bool:
    return dtype.startswith(("fp", "bf"))
