"""The chips that tilefwk models."""

from tilefwk.base.hardware.chip import ARCH_950, ARCH_A2, Chip
from tilefwk.base.hardware.names import find_chip

__all__ = ["ARCH_950", "ARCH_A2", "Chip", "find_chip"]
