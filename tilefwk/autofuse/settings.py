"""Every setting: the variable that carries it in CANN 9.1, and the values that it takes."""

import re
from dataclasses import asdict
from typing import Literal, NamedTuple, TypeAlias

from tilefwk.autofuse.forcing import parse_forced_cases
from tilefwk.autofuse.strategy import AutoFuseConfig
from tilefwk.base.errors import InputError, suggest

FLAGS = "AUTOFUSE_FLAGS"
DFX_FLAGS = "AUTOFUSE_DFX_FLAGS"
VARIABLES = (FLAGS, DFX_FLAGS)

Value: TypeAlias = bool | int | str
Kind: TypeAlias = Literal["switch", "integer", "word", "words", "text"]

_INT32_MAX = 2**31 - 1
_UINT64_MAX = 2**64 - 1
_PASSES = ("reduce", "concat", "slice", "split", "gather", "transpose", "matmul", "conv")


class Setting(NamedTuple):
    key: str
    variable: str | None  # None: no flag of the vendor's sets it
    kind: Kind
    low: int = 0
    high: int = _INT32_MAX
    words: tuple[str, ...] = ()
    needs_dashes: bool = False

    @property
    def default(self) -> Value:
        return MODELLED_DEFAULTS.get(self.key, False if self.kind == "switch" else "")

    @property
    def accepted(self) -> str:
        return {
            "switch": "true or false",
            "integer": f"a whole number from {self.low} to {self.high}",
            "word": " or ".join(self.words),
            "words": f"a comma list of {', '.join(self.words)}",
            "text": "text",
        }[self.kind]

    def parse(self, text: str) -> Value:
        """The value that the text spells exactly, as CANN reads it; else InputError."""
        if self.kind == "switch" and text in ("true", "false"):
            return text == "true"
        if self.kind == "integer":
            number = parse_integer(text)
            if number is not None and self.low <= number <= self.high:
                return number
        if self.kind == "word" and text in self.words:
            return text
        if self.kind == "words" and set(split_list(text)) <= set(self.words):
            return text
        if self.kind == "text":
            if self.key == "force_tiling_case":
                parse_forced_cases(text)
            return text
        fix = suggest(text, self.words) if self.kind == "word" else f"give {self.accepted}"
        raise InputError(f"{text[:60]!r} is not valid", fix)


MODELLED_DEFAULTS: dict[str, Value] = asdict(AutoFuseConfig())

_TABLE = (
    Setting("autofuse_enable_pgo", FLAGS, "switch"),
    Setting("autofuse_pgo_algo", DFX_FLAGS, "word", words=("core_select", "pruning")),
    Setting("autofuse_pgo_step_max", DFX_FLAGS, "integer", 1, 1024),
    Setting("autofuse_pgo_topn", DFX_FLAGS, "integer", needs_dashes=True),
    Setting(
        "autofuse_att_algorithm", DFX_FLAGS, "word", words=("AxesReorder", "HighPerf", "Golden")
    ),
    Setting("max_iter_num", None, "integer", 1, 2000),
    Setting("att_accuracy_level", DFX_FLAGS, "integer", 0, 1),
    Setting("att_enable_small_shape_strategy", DFX_FLAGS, "switch"),
    Setting("att_enable_multicore_ub_tradeoff", DFX_FLAGS, "switch"),
    Setting("att_ub_threshold", DFX_FLAGS, "integer", 0, 100),
    Setting("att_corenum_threshold", DFX_FLAGS, "integer", 0, 100),
    Setting("att_profiling", DFX_FLAGS, "switch"),
    Setting("autofuse_enable_tiling_cache", DFX_FLAGS, "switch"),
    Setting("force_schedule_result", DFX_FLAGS, "integer", -1, 100),
    Setting("force_tiling_case", DFX_FLAGS, "text"),
    Setting("force_template_op_name", DFX_FLAGS, "text"),
    Setting("max_fused_loop_ops", None, "integer", 0, _UINT64_MAX),
    Setting("max_fused_loop_loads", None, "integer", 1),
    Setting("max_k_for_vectorize_mm", None, "integer"),
    Setting("recomputation_threshold", FLAGS, "integer", 0, 255, needs_dashes=True),
    Setting("max_fuse_rounds", None, "integer"),
    Setting("max_proximity", None, "integer"),
    Setting("max_fusion_size", FLAGS, "integer", 0, _UINT64_MAX, needs_dashes=True),
    # CANN reads these too, but tilefwk does not model them.
    Setting("enable_autofuse", FLAGS, "switch", needs_dashes=True),
    Setting("autofuse_enable_pass", FLAGS, "words", words=_PASSES, needs_dashes=True),
    Setting("autofuse_disable_pass", FLAGS, "words", words=_PASSES, needs_dashes=True),
    Setting("autofuse_enhance_precision_blacklist", FLAGS, "text", needs_dashes=True),
    Setting("experimental_enable_jit_executor_v2", FLAGS, "switch", needs_dashes=True),
    Setting("codegen_compile_debug", DFX_FLAGS, "switch", needs_dashes=True),
    Setting("debug_dir", DFX_FLAGS, "text", needs_dashes=True),
    Setting("disable_lifting", DFX_FLAGS, "switch", needs_dashes=True),
    Setting("skip_node_names_cfg", DFX_FLAGS, "text", needs_dashes=True),
    Setting("subgraph_recover", DFX_FLAGS, "text", needs_dashes=True),
    Setting("mlir_codegen_config", DFX_FLAGS, "text", needs_dashes=True),
)
SETTINGS = {setting.key: setting for setting in _TABLE}


def checked(key: str, given: object) -> Value:
    """The value of an option, from Python or as text. The error's place is the key."""
    if key not in SETTINGS:
        raise InputError(f"unknown setting {str(key)[:60]!r}", suggest(str(key), SETTINGS))
    setting = SETTINGS[key]
    try:
        return setting.parse(_option_text(setting, given))
    except InputError as error:
        raise InputError(error.problem, error.fix, key) from None


def _option_text(setting: Setting, given: object) -> str:
    if isinstance(given, int) and given.bit_length() > 128:  # str() refuses huge numbers
        raise InputError("this number is too large", f"give {setting.accepted}")
    if setting.kind != "text":
        return str(given).strip().lower() if setting.kind == "switch" else str(given).strip()
    if isinstance(given, str) or type(given) is int:
        return str(given)
    raise InputError(f"{str(given)[:60]!r} is not valid", "give text")


def parse_integer(text: str) -> int | None:
    """A sign and ASCII digits, nothing else; None past 20 digits, which no setting takes."""
    match = re.fullmatch(r"([+-]?)0*([0-9]{1,20})", text)
    return int(match[1] + match[2]) if match else None


def split_list(text: str) -> list[str]:
    return [word for word in text.split(",") if word]


def flag_text(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


FUSION_SETTINGS = (
    *("max_fused_loop_ops", "max_fused_loop_loads", "max_k_for_vectorize_mm"),
    *("recomputation_threshold", "max_fuse_rounds", "max_proximity", "max_fusion_size"),
)
