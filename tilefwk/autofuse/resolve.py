"""The settings of one run: options first, else the environment, else the defaults."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tilefwk.autofuse.flags import read_flags
from tilefwk.autofuse.forcing import parse_forced_cases
from tilefwk.autofuse.settings import DFX_FLAGS, MODELLED_DEFAULTS, Value, checked
from tilefwk.autofuse.strategy import AutoFuseConfig
from tilefwk.base.errors import located

log = logging.getLogger(__name__)


def resolve_config(overrides: Mapping[str, object], environ: Mapping[str, str]) -> AutoFuseConfig:
    """Options, as Python values or as text, are checked strictly; the environment as CANN does."""
    options = {key: checked(key, given) for key, given in overrides.items()}
    reading = read_flags(environ)
    modelled: dict[str, Any] = {k: v for k, v in options.items() if k in MODELLED_DEFAULTS}
    config = replace(reading.config, **modelled)
    with located(file=DFX_FLAGS, place="force_tiling_case"):  # an option has passed already
        parse_forced_cases(config.force_tiling_case)

    given = reading.values | options
    for warning in (*reading.warnings, *_unmodelled(given), *_without_effect(config, given)):
        log.warning("%s", warning)
    return config


def _unmodelled(given: Mapping[str, Value]) -> Iterator[str]:
    for key, value in given.items():
        is_assumed = key == "autofuse_enable_pass" or (key, value) == ("enable_autofuse", True)
        if key not in MODELLED_DEFAULTS and not is_assumed:
            yield f"{key} has no effect: CANN reads it, but tilefwk does not model it"


def _without_effect(config: AutoFuseConfig, given: Collection[str]) -> Iterator[str]:
    algorithm, trades = config.autofuse_att_algorithm, config.att_enable_multicore_ub_tradeoff
    reorders, prunes = algorithm == "AxesReorder", config.autofuse_pgo_algo == "pruning"
    uses_ub_share = reorders or config.att_enable_small_shape_strategy
    forces = bool(config.force_tiling_case) or config.force_schedule_result >= 0
    needs_switch = "it needs att_enable_multicore_ub_tradeoff=true"
    ignored = f"{algorithm} ignores it"
    rules = (
        ("autofuse_enable_pgo", config.autofuse_enable_pgo, "tuning always runs PGO"),
        ("autofuse_pgo_step_max", prunes, "it needs autofuse_pgo_algo=pruning"),
        ("max_iter_num", algorithm == "HighPerf", "it needs autofuse_att_algorithm=HighPerf"),
        ("att_accuracy_level", reorders, f"{ignored}, and only core_select's candidates follow it"),
        ("att_enable_multicore_ub_tradeoff", uses_ub_share or not trades, ignored),
        ("att_ub_threshold", trades and uses_ub_share, ignored if trades else needs_switch),
        ("att_corenum_threshold", trades and reorders, ignored if trades else needs_switch),
        ("force_template_op_name", forces, "it needs force_tiling_case or force_schedule_result"),
    )
    for key, applies, reason in rules:
        if key in given and not applies:
            yield f"{key} does not apply: {reason}"
    if prunes and config.autofuse_pgo_step_max % 2:
        yield (
            f"autofuse_pgo_step_max={config.autofuse_pgo_step_max} is odd, so pruning uses 16, "
            "as CANN does; give an even number"
        )
