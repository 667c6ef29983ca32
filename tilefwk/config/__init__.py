"""AutoFuse flags and strategy settings."""

from tilefwk.config.forcing import ForcedCase, parse_forced_cases
from tilefwk.config.strategy import AutoFuseConfig

__all__ = ["AutoFuseConfig", "ForcedCase", "parse_forced_cases"]
