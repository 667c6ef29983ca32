"""Read AUTOFUSE_FLAGS and AUTOFUSE_DFX_FLAGS as CANN does, and say what it would silently lose."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tilefwk.autofuse.repair import intended
from tilefwk.autofuse.settings import (
    DFX_FLAGS,
    MODELLED_DEFAULTS,
    SETTINGS,
    VARIABLES,
    Setting,
    Value,
    checked,
    flag_text,
    parse_integer,
    split_list,
)
from tilefwk.autofuse.strategy import AutoFuseConfig
from tilefwk.base.errors import InputError

_PRUNING_OPTION = "autofuse_pgo_algo=pruning"


class FlagWarning(NamedTuple):
    variable: str
    item: str
    problem: str
    fix: str  # the corrected strings, as shell assignments

    def __str__(self) -> str:
        return f"{self.variable}: {self.item[:100]!r} {self.problem}; {self.fix}"


class FlagReading(NamedTuple):
    values: dict[str, Value]  # each key that counts as set, with the value that it ends up with
    warnings: tuple[FlagWarning, ...]
    corrected: dict[str, str]  # by variable; only those that should change

    @property
    def config(self) -> AutoFuseConfig:
        fields: dict[str, Any] = {k: v for k, v in self.values.items() if k in MODELLED_DEFAULTS}
        if "max_fusion_size" in fields:  # CANN's one flag sets both limits
            fields["max_fused_loop_ops"] = fields["max_fusion_size"]
        return AutoFuseConfig(**fields)

    @property
    def cann_values(self) -> dict[str, Value]:
        """`values` as CANN itself has them: it lacks Golden."""
        if self.values.get("autofuse_att_algorithm") == "Golden":
            return self.values | {"autofuse_att_algorithm": "AxesReorder"}
        return self.values

    @property
    def enabled_passes(self) -> list[str]:
        enabled, disabled = (
            set(split_list(str(self.values.get(key, ""))))
            for key in ("autofuse_enable_pass", "autofuse_disable_pass")
        )
        return sorted(enabled - disabled)


class _Item(NamedTuple):
    variable: str
    text: str
    key: str = ""  # empty if CANN drops the item
    value_text: str = ""
    problem: str = ""


def read_flags(environ: Mapping[str, str]) -> FlagReading:
    """Read the flags. This never raises, as CANN's parser never does."""
    items = [
        _split_item(variable, text)
        for variable in VARIABLES
        for text in environ.get(variable, "").split(";")
        if text.strip()
    ]
    last = {item.key: index for index, item in enumerate(items) if item.key}
    values: dict[str, Value] = {}
    for index, item in enumerate(items):
        if item.key and last[item.key] != index:
            items[index] = item._replace(problem="is dropped: a later item has the same key")
        elif item.key:
            value, problem = _read_value(SETTINGS[item.key], item.value_text)
            items[index] = item._replace(problem=problem)
            if value is not None:
                values[item.key] = value

    corrected = _corrected(items)
    warnings = [_warning(item, corrected) for item in items if item.problem]
    return FlagReading(values, (*warnings, *_remarks(values, environ)), corrected)


def dfx_flag_string(settings: Mapping[str, object]) -> str:
    """A value for AUTOFUSE_DFX_FLAGS that CANN reads back as exactly these settings."""
    options = {}
    for key, given in settings.items():
        text = flag_text(checked(key, given))
        if SETTINGS[key].variable != DFX_FLAGS:
            raise InputError(f"{DFX_FLAGS} cannot carry this setting", "leave it out", key)
        if (key, text) == ("autofuse_att_algorithm", "Golden"):
            raise InputError("CANN has no Golden", "choose AxesReorder or HighPerf", key)
        if set(text) & set(";=\0"):
            raise InputError(f"CANN cannot read {text[:60]!r}", "remove each ; and =", key)
        if text and (key, text) != ("force_schedule_result", "-1"):  # both mean unset
            options[key] = text
    return _joined(options)


def _split_item(variable: str, text: str) -> _Item:
    parts = text.removesuffix("=").split("=")
    key = parts[0].removeprefix("--")
    setting = SETTINGS.get(key)
    if len(parts) > 2:
        reason = "it holds more than one '=', and only ';' separates options"
    elif len(parts) < 2:
        reason = "it has no value"
    elif setting is None and key.strip().lstrip("-") in SETTINGS:
        reason = "a key takes two dashes and no spaces"
    elif setting is None:
        reason = "CANN 9.1 has no such key"
    elif setting.variable is None:
        reason = f"no flag sets {key}, which tilefwk takes as --set {key}=VALUE"
    elif setting.variable != variable:
        reason = f"its key belongs in {setting.variable}"
    elif setting.needs_dashes and key == parts[0]:
        reason = "this key needs its two dashes"
    else:
        return _Item(variable, text, key, parts[1])
    return _Item(variable, text, problem=f"is dropped: {reason}")


def _read_value(setting: Setting, text: str) -> tuple[Value | None, str]:
    """What CANN makes of a value (None: the key stays unset), and what is wrong with it."""
    try:
        return setting.parse(text), ""
    except InputError as error:
        if setting.kind == "text":
            return text, f"makes compilation fail: {error.problem}"
    wanted = f"it takes {setting.accepted}"
    if setting.kind == "words":
        known = [word for word in split_list(text) if word in setting.words]
        return ",".join(known), f"loses its unknown words: {wanted}"
    number = parse_integer(text)
    is_int64 = number is not None and -(2**63) <= number < 2**63
    if setting.needs_dashes or (setting.kind == "integer" and not is_int64):
        return None, f"is dropped: {wanted}"
    # The vendor's fallback for this one switch is not its default.
    fallback = True if setting.key == "autofuse_enable_tiling_cache" else setting.default
    return fallback, f"is reset to {flag_text(fallback)}: {wanted}"


def _corrected(items: list[_Item]) -> dict[str, str]:
    options: dict[str, str] = {}
    changed = set()
    for item in items:
        if item.problem:
            meant = dict(intended(item.text))
            changed |= {item.variable, *(SETTINGS[key].variable for key in meant)}
            options |= meant
        elif item.value_text:
            options[item.key] = item.value_text
    return {
        variable: _joined({k: v for k, v in options.items() if SETTINGS[k].variable == variable})
        for variable in VARIABLES
        if variable in changed
    }


def _warning(item: _Item, corrected: Mapping[str, str]) -> FlagWarning:
    touched = {item.variable, *(SETTINGS[key].variable for key, _ in intended(item.text))}
    assignments = [
        f"{name}={shlex.quote(text)}" for name, text in corrected.items() if name in touched
    ]
    return FlagWarning(item.variable, item.text, item.problem, f"use {' '.join(assignments)}")


def _remarks(values: Mapping[str, Value], environ: Mapping[str, str]) -> Iterator[FlagWarning]:
    """Say where CANN does something other than what its parser read, or than tilefwk does."""
    if values.get("autofuse_att_algorithm") == "Golden":
        problem = "is reset to AxesReorder by CANN"
        yield FlagWarning(
            DFX_FLAGS, "autofuse_att_algorithm=Golden", problem, "tilefwk runs Golden"
        )
    if (
        _PRUNING_OPTION in environ.get(DFX_FLAGS, "")
        and values.get("autofuse_pgo_algo") != "pruning"
    ):
        problem = "is lost to CANN's parser, yet its PGO runner finds the text and expects pruning"
        yield FlagWarning(DFX_FLAGS, _PRUNING_OPTION, problem, "correct the string or remove it")


def _joined(options: Mapping[str, str]) -> str:
    return ";".join(f"--{key}={text}" for key, text in options.items())
