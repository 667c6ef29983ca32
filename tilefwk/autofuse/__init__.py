"""AutoFuse flags and strategy settings."""

from tilefwk.autofuse.flags import FlagReading, FlagWarning, dfx_flag_string, read_flags
from tilefwk.autofuse.forcing import ForcedCase, parse_forced_cases
from tilefwk.autofuse.resolve import resolve_config
from tilefwk.autofuse.settings import SETTINGS, Setting
from tilefwk.autofuse.strategy import AutoFuseConfig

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
