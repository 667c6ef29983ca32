"""From the names that CANN, AutoFuse and PyTorch give an op to its name in the table."""

import re

from tilefwk.base.errors import InputError, suggest
from tilefwk.kinds.vector.table import FUSED, OPS

_OTHER_NAMES = {
    "Add": ("BiasAdd",),
    "AddRmsNorm": ("InplaceAddRmsNorm", "AddRmsNormBias"),
    "AddLayerNorm": ("InplaceAddLayerNorm",),
    "BroadcastTo": ("Broadcast", "Expand"),
    "ClipByValue": ("Clamp", "Clip", "Hardtanh"),
    "Concat": ("Cat",),
    "Equal": ("Eq",),
    "FastGelu": ("QuickGelu",),
    "Greater": ("Gt",),
    "GreaterEqual": ("Ge",),
    "Less": ("Lt",),
    "LessEqual": ("Le",),
    "Log": ("Ln",),
    "Neg": ("Negative",),
    "NotEqual": ("Ne",),
    "Pow": ("Pows", "Power"),
    "RealDiv": ("Div", "TrueDiv"),
    "ReduceAll": ("All",),
    "ReduceAny": ("Any",),
    "ReduceMax": ("Max", "Amax"),
    "ReduceMean": ("Mean",),
    "ReduceMin": ("Min", "Amin"),
    "ReduceProd": ("Prod",),
    "ReduceStd": ("Std",),
    "ReduceSum": ("Sum",),
    "ReduceVar": ("Var",),
    "RotaryPositionEmbedding": ("RotaryMul", "Rope"),
    "Round": ("Rint",),
    "Select": ("Where",),
    "SiluGrad": ("SwishGrad",),
    "Slice": ("StridedSlice",),
    "Split": ("SplitV", "Chunk"),
    "Swish": ("Silu",),
    "TensorMove": ("Identity", "Copy", "Contiguous"),
    "Transpose": ("Permute",),
    "TruncateMod": ("Mod", "Fmod"),
}
_SPELLINGS = {each: name for name in OPS for each in (name, *_OTHER_NAMES.get(name, ()))}
_NAMES = {each.lower(): name for each, name in (_SPELLINGS | {FUSED: FUSED}).items()}
_VERSION = re.compile(r"(v\d+)?d?$")  # ReduceSumD, LayerNormV3, ConcatV2D


def find_op(spelling: str) -> str | None:
    """The table's name for an op, whatever its letter case and version suffix."""
    word = spelling.strip().replace("_", "").lower().removeprefix("aclnn")
    return _NAMES.get(word) or _NAMES.get(_VERSION.sub("", word, count=1))


def op_name(spelling: object) -> str:
    if name := find_op(str(spelling)):
        return name
    fix = suggest(str(spelling), _SPELLINGS)
    raise InputError(f"unknown vector op {str(spelling)[:60]!r}", fix)
