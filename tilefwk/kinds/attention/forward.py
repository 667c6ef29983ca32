"""The forward templates: latent attention (MLA), and grouped-query attention for all the rest."""

from collections.abc import Sequence

from tilefwk.base.hardware import ARCH_A2
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.attention import execution, tiling_data, timing
from tilefwk.kinds.attention.space import GQA, MLA
from tilefwk.kinds.attention.stages import FORWARD_STAGES, MERGE_STAGES, rates_for
from tilefwk.kinds.attention.template import AttentionTemplate
from tilefwk.kinds.batches import SparseMode
from tilefwk.kinds.protocols import Array, plain_args_format
from tilefwk.kinds.record import Tensor
from tilefwk.sim.constants import Constants
from tilefwk.sim.program import Phase, Program


class ForwardTemplate(AttentionTemplate):
    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._tensors()[:3] + self._masks()

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._tensors()[3:]

    def args_format(self) -> str:
        return plain_args_format(3 + len(self._masks()), 1)

    def program(self, launch: LaunchRecord, constants: Constants) -> Program:
        plan = tiling_data.decode(self.shape, launch.tiling_data)
        phases = [self._block_phase(plan, FORWARD_STAGES, constants)]
        if plan.cuts_rows:
            rates = rates_for(self.op, self.chip, constants)
            work = timing.merge_work(plan.tasks, plan.fd_slice, rates)
            phases.append(Phase("merge", "AIV", MERGE_STAGES, work, 0.0, constants["overlap"]))
        launch_us = timing.launch_us(self.shape, len(plan.ends), constants)
        return Program(self.chip.clock_mhz, launch_us, tuple(phases))

    def run_untiled(self, inputs: Sequence[Array]) -> list[Array]:
        return [execution.forward_untiled(execution.Batch(self.shape, inputs))[0]]

    def run_tiled(self, launch: LaunchRecord, inputs: Sequence[Array]) -> list[Array]:
        plan = tiling_data.decode(self.shape, launch.tiling_data)
        batch = execution.Batch(self.shape, inputs)
        return [execution.forward_tiled(batch, plan.tiles, plan.ends, plan.tasks)]


class LatentTemplate(ForwardTemplate):
    kernel = MLA

    def declines(self) -> str | None:
        op = self.op
        if not op.is_latent or op.training or op.kv_heads > 1:
            return "the MLA kernel serves inference with one KV head of 512 + 64"
        if op.group > 128 or op.group.bit_count() > 1:
            return "the MLA kernel needs a power of two of query heads, up to 128"
        is_other_mode = op.sparse_mode in (SparseMode.ALL_MASK, SparseMode.LEFT_UP_CAUSAL)
        if is_other_mode or op.prefix or op.layout == "NTD":
            return "the MLA kernel has no sparse mode 1 or 2, no prefix and no layout NTD"
        return super().declines()


class GroupedTemplate(ForwardTemplate):
    kernel = GQA

    def declines(self) -> str | None:
        if self.op.backward:
            return "the GQA kernel runs forward only"
        if self.chip.npu_arch == ARCH_A2 and self.chip.vector_cores_per_cube == 1:
            return "the GQA kernel needs two vector cores for each cube core"
        return super().declines()
