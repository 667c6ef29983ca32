"""The template of an op without a tiling: an empty space, with the time from its row."""

from collections.abc import Iterator

import numpy as np

from tilefwk.base.arithmetic import Floats
from tilefwk.base.hardware import ARCH_950
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.fixed.record import FixedOp
from tilefwk.kinds.fixed.table import TABLE
from tilefwk.kinds.protocols import Modelled
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import least_memory_us
from tilefwk.sim.pipeline import Stage
from tilefwk.sim.program import CoreWork, Phase, Program, Run
from tilefwk.space import Candidates, Check, Parameter, Tiling


class FixedTemplate(Modelled[FixedOp]):
    def __init__(self, op: FixedOp, target: Target, constants: Constants) -> None:
        super().__init__(op, target, constants)
        self._row = TABLE[op.op]
        self._cost = self._row.cost(op, self.chip, constants)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return ()

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        return iter(())

    def default_tiling(self) -> Tiling:
        return ()

    @property
    def baseline(self) -> Baseline:
        return "vendor"

    @property
    def apply(self) -> Apply:
        return "none"

    @property
    def apply_note(self) -> str:
        return "This op has no tiling, so there is nothing to tune."

    @property
    def guesses(self) -> tuple[str, ...]:
        is_950 = self.chip.npu_arch == ARCH_950
        reason = "the 950 has one timing of it at most" if is_950 else self._cost.guess
        return (f"the time of {self.op.op} is a guess: {reason}",) if reason else ()

    def bound_us(self) -> float:
        chip, cost = self.chip, self._cost
        macs_per_us = chip.cube_cores * chip.fp16_macs_per_cycle * chip.clock_mhz
        cubes_us = cost.flops / 2 / macs_per_us / (2 if self.op.value_bytes < 2 else 1)
        return max(cubes_us, least_memory_us(chip, cost.hbm_bytes, self.op.l2 == "warm"))

    def batch_time_us(self, candidates: Candidates, constants: Constants) -> Floats:
        return np.full(len(candidates), sum(self._start_and_work_us(constants)))

    def program(self, launch: LaunchRecord, constants: Constants) -> Program:
        start_us, work_us = self._start_and_work_us(constants)
        clock_mhz, name = self.chip.clock_mhz, self.op.op
        work = CoreWork([Run(1, (work_us * clock_mhz,))], self.chip.cube_cores)
        phase = Phase(name, "MIX", (Stage(name, self._row.pipe),), [work], 0.0, 1.0)
        return Program(clock_mhz, start_us, (phase,))

    def _start_and_work_us(self, constants: Constants) -> tuple[float, float]:
        """Return both parts of the time. A form from a faster chip never beats this roofline."""
        cost = self._row.cost(self.op, self.chip, constants)
        return cost.start_us, max(cost.work_us, self.bound_us() - cost.start_us)
