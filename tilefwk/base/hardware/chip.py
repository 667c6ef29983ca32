"""The figures of one chip, and the table of known chips."""

import csv
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

ARCH_A2 = 2201  # the vendor's NpuArch; A3 has the same core
ARCH_950 = 3510
KIB = 1024
_USUAL_PARTS = {"A2": "Ascend910B2", "A3": "Ascend910_9382", "950": "Ascend950PR_9579"}
_WIDEST_RATIO = 10_000  # between a figure of any chip and the same figure of a 910B2


@dataclass(frozen=True)
class Chip:
    """Buffer sizes and `*_per_cycle` rates are for one core alone; 1 TB/s is 10^6 bytes per us."""

    name: str
    family: str
    npu_arch: int
    cube_cores: int
    vector_cores: int
    clock_mhz: float
    ub_bytes: int
    l1_bytes: int
    l0a_bytes: int
    l0b_bytes: int
    l0c_bytes: int
    l2_bytes: int
    hbm_tbps: float
    l2_tbps: float
    fp16_macs_per_cycle: int
    vector_bytes_per_cycle: int
    gm_to_l1_bytes_per_cycle: float
    gm_to_ub_bytes_per_cycle: float
    ub_to_gm_bytes_per_cycle: float
    fixpipe_bytes_per_cycle: float
    l1_to_l0a_bytes_per_cycle: float
    l1_to_l0b_bytes_per_cycle: float
    gm_align_bytes: int
    given: tuple[str, ...] = field(default=(), compare=False)  # the figures that the user set
    memory_bytes: int = field(default=64 * KIB**3, compare=False)  # changes no time, so no key

    def __hash__(self) -> int:
        return hash(self.name)  # many memos go by the chip, and few chips share a name

    def figures(self) -> dict[str, Any]:
        others = ("given", "memory_bytes")
        return {name: value for name, value in vars(self).items() if name not in others}

    @property
    def warnings(self) -> tuple[str, ...]:
        """Return what users must know about a figure that no source gives for this part."""
        if self.name != "Ascend910B4-1" or "hbm_tbps" in self.given:
            return ()
        return (
            f"The 910B4-1 has twice the memory of a 910B4, and its rate is not known. Times assume "
            f"the 910B4's {self.hbm_tbps:g} TB/s; give yours as in `--soc 910B4-1,hbm_tbps=1.6`.",
        )

    @property
    def vector_cores_per_cube(self) -> int:
        return max(1, self.vector_cores // self.cube_cores)


def _ports(gm_to_l1: int, gm_to_ub: int, ub_to_gm: int, fixpipe: int) -> dict[str, float]:
    return {
        "gm_to_l1_bytes_per_cycle": float(gm_to_l1),
        "gm_to_ub_bytes_per_cycle": float(gm_to_ub),
        "ub_to_gm_bytes_per_cycle": float(ub_to_gm),
        "fixpipe_bytes_per_cycle": float(fixpipe),
    }


# Sizes are from CANN's platform files, rates from the tables in Ascend/msopprof.
_CORE_A2: dict[str, Any] = {
    "npu_arch": ARCH_A2,
    "ub_bytes": 192 * KIB,
    "l1_bytes": 512 * KIB,
    "l0a_bytes": 64 * KIB,
    "l0b_bytes": 64 * KIB,
    "l0c_bytes": 128 * KIB,
    "fp16_macs_per_cycle": 4096,
    "vector_bytes_per_cycle": 256,
    "l1_to_l0a_bytes_per_cycle": 256.0,
    "l1_to_l0b_bytes_per_cycle": 128.0,
    "gm_align_bytes": 512,
    **_ports(153, 128, 108, 121),
}
_CORE_A2_1500_MHZ = _CORE_A2 | _ports(144, 127, 115, 124)
_CORE_950 = _CORE_A2 | {
    "npu_arch": ARCH_950,
    "ub_bytes": 248 * KIB,
    "l0c_bytes": 256 * KIB,
    "l1_to_l0b_bytes_per_cycle": 256.0,
    "gm_align_bytes": 128,
    **_ports(106, 106, 86, 85),
}


def _chip(row: dict[str, str]) -> Chip:
    slow_bin = row["clock_mhz"] == "1500"
    core = _CORE_950 if row["family"] == "950" else _CORE_A2_1500_MHZ if slow_bin else _CORE_A2
    return Chip(
        name=row["name"],
        family=row["family"],
        cube_cores=int(row["cube_cores"]),
        vector_cores=int(row["vector_cores"]),
        clock_mhz=float(row["clock_mhz"]),
        l2_bytes=int(row["l2_mib"]) * KIB * KIB,
        memory_bytes=int(row["memory_gib"]) * KIB**3,
        hbm_tbps=float(row["hbm_tbps"]),
        l2_tbps=float(row["l2_tbps"]),
        **core,
    )


@cache
def known_chips() -> dict[str, Chip]:
    with Path(__file__).with_name("chips.csv").open(newline="") as file:
        return {row["name"]: _chip(row) for row in csv.DictReader(file)}


def listed_chip(name: str, family: str = "") -> Chip:
    """The part of this name; for a name that the table lacks, its family's usual part."""
    chips = known_chips()
    return chips.get(name) or chips[_USUAL_PARTS.get(family, "Ascend910B2")]


def stored_chip(figures: dict[str, Any]) -> Chip:
    """A chip as a key describes it. Raises ValueError or TypeError if no chip can be like that."""
    listed, sample = listed_chip(figures["name"], figures.get("family", "")), listed_chip("")
    chip = replace(listed, **figures, given=tuple(figures))
    for name, value in chip.figures().items():
        usual = getattr(sample, name)
        if type(value) is not type(usual) or not (
            isinstance(value, str) or usual / _WIDEST_RATIO <= value <= usual * _WIDEST_RATIO
        ):
            raise ValueError(f"a chip cannot have this {name}")
    if chip.npu_arch not in (ARCH_A2, ARCH_950):
        raise ValueError("the chip's architecture is unknown")
    return chip
