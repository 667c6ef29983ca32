"""The dtypes of a model's linear layers, from `quantization_config` and `quantize`."""

import fnmatch
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tilefwk.base.errors import InputError, located
from tilefwk.base.limits import MAX_WORKLOAD_BYTES
from tilefwk.workload.model.config import Config
from tilefwk.workload.text import text_file


@dataclass(frozen=True)
class Scheme:
    weights: str = ""  # empty: the model's 16-bit dtype, as for `activations`
    activations: str = ""
    scale_bits: float = 0.0  # for each weight, where small groups of them share a scale
    note: str = ""  # how the ops differ from what the config says


W8A8 = Scheme("int8", "int8")
_FP8 = Scheme("fp8", "fp8")
_FP4_NOTE = "4-bit float weights are timed as int4 ones, with 16-bit activations"
_MXFP4 = Scheme("int4", "", 8 / 32, _FP4_NOTE)
_NVFP4 = Scheme("int4", "", 8 / 16, _FP4_NOTE)
_GROUP_SIZE = 128  # the default of GPTQ and AWQ
_MOST_PATTERNS = 1000
_DESCRIPTION = "quant_model_description.json"  # where msModelSlim lists each tensor's scheme

_ATTENTION = ("self_attn", "attention", "self_attention", "mixer")
_LATENT = ("self_attn", "attn")
_MLP = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "mixer")
_UP, _DOWN = ("gate_proj", "gate_up_proj", "w1", "fc1"), ("down_proj", "w2", "fc2")
_EXPERTS = [f"{mlp}.experts{one}" for mlp in _MLP for one in ("", ".0")]
_SHARED = [f"{mlp}.shared_expert{plural}" for mlp in _MLP for plural in ("", "s")]
# Each op that may be quantised, and what checkpoints call the module that it runs first.
_MODULES = {
    op: [f"{parent}.{name}" for parent in parents for name in names]
    for op, parents, names in (
        ("qkv_proj", _ATTENTION, ("q_proj", "qkv_proj", "wqkv", "query_key_value")),
        ("o_proj", _ATTENTION, ("o_proj", "wo", "dense")),
        ("q_a_proj", _LATENT, ["q_a_proj", "wq_a"]),
        ("q_proj", _LATENT, ["q_b_proj", "q_proj", "wq_b"]),
        ("kv_a_proj", _LATENT, ["kv_a_proj_with_mqa", "wkv"]),
        ("gate_proj", ["self_attn"], ["g_proj"]),
        ("indexer q_proj", ["self_attn.indexer", "attn.indexer"], ["wq_b"]),
        ("indexer k_proj", ["self_attn.indexer"], ["wk"]),
        ("linear in_proj", ["linear_attn"], ["in_proj_qkvz", "in_proj_qkv"]),
        ("linear out_proj", ["linear_attn"], ["out_proj"]),
        ("kimi in_proj", ["self_attn"], ["q_proj"]),
        ("kimi out_proj", ["self_attn"], ["o_proj"]),
        ("mamba in_proj", ["mixer"], ["in_proj"]),
        ("mamba out_proj", ["mixer"], ["out_proj"]),
        ("lightning in_proj", ["self_attn"], ["qkv_proj"]),
        ("lightning out_proj", ["self_attn"], ["out_proj"]),
        ("gate_up_proj", _MLP, _UP),
        ("up_proj", _MLP, ("up_proj", "fc1")),
        ("down_proj", _MLP, _DOWN),
        ("experts gate_up_proj", _EXPERTS, _UP),
        ("experts up_proj", _EXPERTS, ["up_proj"]),
        ("experts down_proj", _EXPERTS, _DOWN),
        ("shared gate_up_proj", _SHARED, _UP),
        ("shared up_proj", _SHARED, ["up_proj"]),
        ("shared down_proj", _SHARED, _DOWN),
    )
}
_ROOTS = ("model", "model.language_model", "language_model.model", "backbone")
_ALL_LINEAR_LAYERS = "Linear"
_IGNORE_KEYS = (
    *("ignore", "ignored_layers", "exclude_modules"),
    *("modules_to_not_convert", "llm_int8_skip_modules"),
)


class _Pattern(NamedTuple):
    expression: re.Pattern[str]
    scheme: Scheme
    layer: int | None = None  # the only one that it can match; a config may have one for each


@dataclass
class Quantisation:
    """A module's scheme is that of its name, else of the first pattern, else the usual one."""

    usual: Scheme = field(default_factory=Scheme)
    names: dict[str, Scheme] = field(default_factory=dict)
    patterns: list[_Pattern] = field(default_factory=list)
    by_op: dict[str, Scheme] = field(default_factory=dict)  # in place of the usual one
    cache_note: str = ""

    def of_layer(self, index: int) -> tuple[tuple[str, Scheme], ...]:
        patterns = [each for each in self.patterns if each.layer in (None, index)]
        return tuple((op, self._scheme(index, op, patterns)) for op in _MODULES)

    def _scheme(self, index: int, op: str, patterns: list[_Pattern]) -> Scheme:
        usual = self.by_op.get(op, self.usual)
        if not self.names and not patterns:
            return usual
        paths = [f"{root}.layers.{index}.{module}" for module in _MODULES[op] for root in _ROOTS]
        named = (self.names[part] for path in paths for part in _parts(path) if part in self.names)
        matched = (each.scheme for each in patterns if any(map(each.expression.match, paths)))
        return next(named, None) or next(matched, usual)

    def add(self, module: object, scheme: Scheme) -> None:
        """`module` is a name, a name with `*`, or `re:` and a regular expression."""
        text = str(module)
        if text == _ALL_LINEAR_LAYERS:
            self.usual = scheme
        elif text.startswith("re:"):
            self.patterns.append(_Pattern(_pattern(text.removeprefix("re:")), scheme))
        elif "*" in text:
            found = re.search(r"layers\.(\d{1,5})\.", text)
            layer = int(found[1]) if found else None
            for glob in (f"*{text}", f"*{text}.*"):
                self.patterns.append(_Pattern(re.compile(fnmatch.translate(glob)), scheme, layer))
        else:
            self.names.setdefault(text.removesuffix(".weight").strip("."), scheme)
        if len(self.patterns) > _MOST_PATTERNS:
            raise InputError(f"there are over {_MOST_PATTERNS:,} patterns", "name the modules")


def _parts(path: str) -> Iterator[str]:
    """Every run of a path's words, the longest first: a name stands for all modules under it."""
    words = path.split(".")
    for length in range(len(words), 0, -1):
        for start in range(len(words) - length + 1):
            yield ".".join(words[start : start + length])


def _pattern(text: str) -> re.Pattern[str]:
    """Repeated groups are refused, since matching one can take exponential time."""
    try:
        if not re.search(r"\)[*+{]", text) and len(re.findall(r"[*+{]", text)) <= 5:
            return re.compile(text)
    except (re.error, RecursionError, OverflowError):
        pass
    fix = "give a regular expression with at most 5 repeats, none of them of a group"
    raise InputError(f"the pattern {text[:60]!r} cannot be used", fix)


def all_w8a8() -> Quantisation:
    """Return int8 for every linear layer but the one that the vendor's W8A8 models leave alone."""
    return Quantisation(W8A8, by_op={"linear out_proj": Scheme()})


def read_quantisation(config: Config, folder: Path) -> Quantisation:
    given = config.anywhere("quantization_config", "compression_config")
    stated = given if isinstance(given, dict) else {"quant_method": given}
    if stated.get("quant_method") in (None, "ascend") and (folder / _DESCRIPTION).is_file():
        stated = _description(folder / _DESCRIPTION) | stated
    result = Quantisation(_usual(stated, config.anywhere("quantize")))
    for key in _IGNORE_KEYS:
        for module in _entries(stated.get(key)):
            result.add(module, Scheme())
    if groups := _sections(stated.get("config_groups")):  # compressed-tensors
        result.usual = Scheme()
        for group in groups:
            for target in _entries(group.get("targets")) or [_ALL_LINEAR_LAYERS]:
                result.add(target, _of_group(group))
    elif given and "fp4" in str(config.get("expert_dtype")):  # DeepSeek-V4's
        result.by_op = dict.fromkeys(("experts gate_up_proj", "experts down_proj"), _MXFP4)
    if isinstance(rules := stated.get("dynamic"), dict):  # GPTQ's exceptions
        for rule, own in rules.items():
            scheme = None if rule.startswith("-:") else _integers({**stated, **_mapping(own)})
            result.add("re:" + re.sub("^[-+]:", "", rule), scheme or Scheme())
    for key, word in stated.items():  # the vendor lists each tensor
        if key.endswith(".weight"):
            result.add(key, _named(str(word), stated) or _unknown(word))
    keys = ("kv_cache_scheme", "kv_cache_type", "kv_quant_type", "fa_quant_type")
    if any(map(stated.get, keys)):
        result.cache_note = "the KV cache is 16-bit, as tilefwk does not model a quantised one"
    return result


def _description(path: Path) -> dict[str, Any]:
    """Read the quantisation's description.

    `parse_document` would not do: a model with experts has more tensors than that allows keys.
    """
    with located(file=str(path)):
        (file := text_file(path)).require_at_most(MAX_WORKLOAD_BYTES)
        text = file.read()
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError, RecursionError):
            raise InputError("this is not a JSON object", "mend it, or move it away") from None


def _usual(stated: dict[str, Any], quantize: object) -> Scheme:
    words = list(map(stated.get, ("quant_method", "quant_algo", "model_quant_type", "quant_type")))
    if "w_bit" in stated and "a_bit" in stated:  # as the vendor's msModelSlim writes them
        words.append(f"w{stated['w_bit']}a{stated['a_bit']}")
    names = [str(word) for word in (*words, stated.get("quantize"), quantize) if word]
    if scheme := next(filter(None, (_named(name, stated) for name in names)), None):
        return scheme
    if any(key.endswith(".weight") for key in stated) or not (names or any(stated.values())):
        return Scheme()
    return _unknown(names[-1] if names else "quantization_config")


def _named(word: str, stated: dict[str, Any]) -> Scheme | None:
    word = word.strip().lower()
    if word in ("float", "none", "bf16", "fp16", "float16", "bfloat16", "w16a16"):
        return Scheme()
    if "fp4" in word:
        return _NVFP4 if "nv" in word else _MXFP4
    if "fp8" in word:
        return Scheme("fp8", "fp8", 8 / 32) if "mx" in word else _FP8
    if found := re.match(r"w([48])a(4|8|16)(?!\d)", word):
        return _of_bits(int(found[1]), int(found[2]), stated.get("group_size"))
    if word == "bitsandbytes":
        return _of_bits(4, 16, 64) if stated.get("load_in_4bit") else W8A8
    return _integers(stated) if re.match(r"gptq|awq|auto.round", word) else None


def _integers(stated: dict[str, Any]) -> Scheme:
    group_size = stated.get("group_size", stated.get("q_group_size", _GROUP_SIZE))
    return _of_bits(stated.get("bits", stated.get("w_bit", 4)), 16, group_size)


def _of_group(group: dict[str, Any]) -> Scheme:
    weights, inputs = _mapping(group.get("weights")), _mapping(group.get("input_activations"))
    bits, input_bits = weights.get("num_bits", 16), inputs.get("num_bits", 16)
    if weights.get("type") == "float" and bits == 4:
        return _NVFP4 if weights.get("group_size") == 16 else _MXFP4
    if weights.get("type") == "float" and bits == 8:
        note = "fp8 weights are timed as int8 ones, with 16-bit activations"
        return _FP8 if input_bits == 8 else Scheme("int8", note=note)
    return _of_bits(bits, input_bits, weights.get("group_size"))


def _of_bits(weights: Any, activations: Any, group_size: Any) -> Scheme:
    if weights == activations == 16:
        return Scheme()
    if weights not in (4, 8) or activations not in (4, 8, 16) or activations < weights:
        return _unknown(f"w{weights}a{activations}")
    scale_bits = 16 / group_size if type(group_size) is int and group_size > 0 else 0.0
    return Scheme(f"int{weights}", f"int{activations}" * (activations < 16), scale_bits)


def _unknown(word: object) -> Scheme:
    return Scheme(
        note=f"linear layers are 16-bit, as the quantisation {str(word)[:40]!r} names no dtypes "
        'that tilefwk knows; add a key such as "quantize": "w4a16", or import with --w8a8'
    )


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _sections(value: object) -> list[dict[str, Any]]:
    return [each for each in _mapping(value).values() if isinstance(each, dict)]


def _entries(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] * bool(value)
