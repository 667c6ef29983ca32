"""AutoFuse flags and strategy settings."""

from tilefwk.config.flags import FlagReading, FlagWarning, dfx_flag_string, read_flags
from tilefwk.config.forcing import ForcedCase, parse_forced_cases
from tilefwk.config.resolve import resolve_config
from tilefwk.config.settings import SETTINGS, Setting
from tilefwk.config.strategy import AutoFuseConfig

__all__ = [
    "SETTINGS",
    "AutoFuseConfig",
    "FlagReading",
    "FlagWarning",
    "ForcedCase",
    "Setting",
    "dfx_flag_string",
    "parse_forced_cases",
    "read_flags",
    "resolve_config",
]
