"""AutoFuse flags and strategy settings."""

from tilefwk.config.strategy import AutoFuseConfig

__all__ = ["AutoFuseConfig"]
