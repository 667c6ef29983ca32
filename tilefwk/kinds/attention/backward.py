"""The backward template: dQ, dK and dV, summed block by block into a fp32 workspace.

The stock kernel's tiling is not published, so this one walks the forward kernel's grid.
"""

from collections.abc import Sequence

from tilefwk.base.arithmetic import Floats
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.attention import execution, tiling_data, timing
from tilefwk.kinds.attention.space import BACKWARD, Settings
from tilefwk.kinds.attention.stages import BACKWARD_STAGES, BARRIER_CYCLES
from tilefwk.kinds.attention.template import AttentionTemplate
from tilefwk.kinds.protocols import Array, Draws
from tilefwk.kinds.record import Tensor
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import contended_us, hbm_us
from tilefwk.sim.pipeline import Stage
from tilefwk.sim.program import CoreWork, Phase, Program, Run
from tilefwk.space import Candidates

_PASS_STAGES = (Stage("stream", "MTE2"),)


class BackwardTemplate(AttentionTemplate):
    kernel = BACKWARD
    names = Settings._fields[:-1]  # it has no merge

    def declines(self) -> str | None:
        return super().declines() if self.op.backward else "the op is not a backward one"

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """Q, K, V, dO, and the forward pass's output and log-sum-exp."""
        *operands, output = self._tensors()
        return (*operands, output, output, Tensor((*output.shape[:2], 1), "fp32"), *self._masks())

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._tensors()[:3]

    def _passes(self, cores: int, constants: Constants) -> list[tuple[float, float]]:
        """A vector core's cycles and the memory time, before the blocks and after them."""
        port = cores * self.shape.vectors * self.chip.gm_to_ub_bytes_per_cycle
        return [
            (BARRIER_CYCLES + moved / port, hbm_us(self.chip, moved, constants["hbm_efficiency"]))
            for moved in timing.gradient_pass_bytes(self.shape)
        ]

    def batch_time_us(self, candidates: Candidates, constants: Constants) -> Floats:
        times_us = super().batch_time_us(candidates, constants)
        for index, tiling in enumerate(candidates.tolist()):
            for cycles, memory_us in self._passes(self.block_dim(tiling), constants):
                core_us = cycles / self.chip.clock_mhz
                times_us[index] += contended_us(core_us, memory_us, constants["overlap"])
        return times_us

    def program(self, launch: LaunchRecord, constants: Constants) -> Program:
        plan, overlap = tiling_data.decode(self.shape, launch.tiling_data), constants["overlap"]
        cores = len(plan.ends)
        vectors = cores * self.shape.vectors
        prepare, cast = (
            Phase(name, "AIV", _PASS_STAGES, [CoreWork([Run(1, (cycles,))], vectors)], us, overlap)
            for name, (cycles, us) in zip(
                ("prepare", "cast"), self._passes(cores, constants), strict=True
            )
        )
        phases = prepare, self._block_phase(plan, BACKWARD_STAGES, constants), cast
        return Program(self.chip.clock_mhz, timing.launch_us(self.shape, cores, constants), phases)

    def sample_inputs(self, random: Draws) -> list[Array]:
        inputs = super().sample_inputs(random)
        inputs[4:6] = execution.forward_untiled(execution.Batch(self.shape, inputs))
        return inputs

    def run_untiled(self, inputs: Sequence[Array]) -> list[Array]:
        return execution.backward_untiled(execution.Batch(self.shape, inputs))

    def run_tiled(self, launch: LaunchRecord, inputs: Sequence[Array]) -> list[Array]:
        plan = tiling_data.decode(self.shape, launch.tiling_data)
        return execution.backward_tiled(execution.Batch(self.shape, inputs), plan.tiles, plan.ends)
