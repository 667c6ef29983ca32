"""No profile names its chip, but its block counts and cycle counters hint at it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from tilefwk.base.hardware import ARCH_950, Chip
from tilefwk.base.hardware.chip import known_chips
from tilefwk.workload.profile.table import Group

_CLOCK_STEP_MHZ = 50
_FEWEST_CORES = 20  # smaller block counts are small kernels far more often than small chips
_USUAL_SHARE = 0.3  # of the AI cores' time, for a block count to be taken as the chip's
_STRAY_SHARE = 0.1  # of the time, in rows whose counters may be another task's
_FIRST_GENERATION_MHZ = 1200  # the 910A parts run at or below it


@dataclass(frozen=True)
class ChipClues:
    cube_cores: int | None
    clock_mhz: int | None

    def __str__(self) -> str:
        cores = f"{self.cube_cores} cube cores" if self.cube_cores else ""
        clock = f"{self.clock_mhz} MHz" if self.clock_mhz else ""
        return " at ".join(part for part in (cores, clock) if part)

    def fits_cores(self, chip: Chip) -> bool:
        return self.cube_cores in (None, chip.cube_cores)

    def fits(self, chip: Chip) -> bool:
        return self.fits_cores(chip) and abs(self.clock_on(chip) - chip.clock_mhz) < _CLOCK_STEP_MHZ

    def clock_on(self, chip: Chip) -> float:
        """The 950's counters show less than its clock, the more so under an uneven load."""
        if chip.npu_arch == ARCH_950:
            return max(self.clock_mhz or 0, chip.clock_mhz)
        return self.clock_mhz or chip.clock_mhz

    def likely_soc(self) -> str:
        """The first known chip with that many cores."""
        return next(name for name, chip in known_chips().items() if self.fits_cores(chip))

    def advice(self, chosen: Chip | None = None) -> str:
        """The `--soc` values that agree with the profile."""
        clock_mhz = self.clock_mhz or 0
        if 0 < clock_mhz <= _FIRST_GENERATION_MHZ:
            return "a first-generation 910, which tilefwk cannot model (--soc 910B2 is an A2)"
        chips = [chip for chip in known_chips().values() if self.fits_cores(chip)]
        names = [_short(chip) for chip in chips if self.fits(chip)]
        if not names and chosen and chosen.name in known_chips() and self.fits_cores(chosen):
            names = [f"{_short(chosen)},clock_mhz={clock_mhz}"]
        elif not names:
            # Some parts run faster than their platform file says, so the slower ones come first.
            chips.sort(key=lambda chip: (chip.clock_mhz > clock_mhz, len(chip.name)))
            names = [f"{_short(chip)},clock_mhz={clock_mhz}" for chip in chips[:2]]
        return " or ".join(f"--soc {name}" for name in names[:4])


def clues_in(groups: Collection[Group]) -> ChipClues:
    full_counts = {chip.cube_cores for chip in known_chips().values()}
    time_by_cores: dict[int, float] = defaultdict(float)
    time_by_clock: dict[int, float] = defaultdict(float)
    on_cores = [group for group in groups if group.on_ai_core]
    for group in on_cores:
        on_vector_cores = group.unit in ("AI_VECTOR_CORE", "MIX_AIV")
        cores = group.block_dim / 2 if on_vector_cores else group.block_dim
        if cores in full_counts and cores >= _FEWEST_CORES:
            time_by_cores[int(cores)] += group.total_us
        if group.clock_mhz and 100 <= group.clock_mhz <= 10_000:
            time_by_clock[round(group.clock_mhz / _CLOCK_STEP_MHZ) * _CLOCK_STEP_MHZ] += (
                group.total_us
            )
    enough_us = _USUAL_SHARE * sum(group.total_us for group in on_cores)
    usual_cores, clock_mhz = _usual(time_by_cores, enough_us), _usual(time_by_clock, enough_us)
    # No row counts more cycles than the clock gives, so faster rows refute the usual figure.
    faster_us = sum(us for mhz, us in time_by_clock.items() if mhz > (clock_mhz or 0))
    architectures = {c.npu_arch for c in known_chips().values() if c.cube_cores == usual_cores}
    is_first_generation = (clock_mhz or 0) <= _FIRST_GENERATION_MHZ and all(
        group.unit in ("", "AI_CORE") for group in on_cores
    )
    is_950 = architectures == {ARCH_950} and not is_first_generation
    is_refuted = is_950 or faster_us > _STRAY_SHARE * sum(time_by_clock.values())
    return ChipClues(usual_cores, None if is_refuted else clock_mhz)


def _usual(time_us: dict[int, float], enough_us: float) -> int | None:
    usual = max(time_us, key=time_us.__getitem__, default=None)
    return usual if usual and time_us[usual] >= enough_us else None


def _short(chip: Chip) -> str:
    return chip.name.removeprefix("Ascend")
