"""Every row of a profile, for what the merged ops cannot tell: order, steps, cores and pipes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilefwk.kinds.profiled import Slot


@dataclass(frozen=True)
class RowGroup:
    """The rows with one type, core type, block count and set of tensors."""

    name: str  # of the first
    op_type: str
    unit: str  # AI_CORE, AI_VECTOR_CORE, MIX_AIC, MIX_AIV, AI_CPU, ...; empty if not recorded
    on_ai_core: bool
    communicates: bool
    block_dim: int
    inputs: tuple[Slot, ...]  # none where they were not recorded, or cannot be read
    outputs: tuple[Slot, ...]
    count: int
    total_us: float
    pipe_shares: Mapping[str, float]  # each pipe's busy time over the duration, in the first rows
    op_index: int | None  # among the workload's ops; None if the rows are skipped
    skip_reason: str

    @property
    def drives_collective(self) -> bool:
        """Whether it is the AI CPU's task that runs beside a collective, as on the A3."""
        return "CPU" in self.unit.upper() and self.communicates

    @property
    def on_ai_cpu(self) -> bool:
        return "CPU" in self.unit.upper() and not self.communicates


@dataclass(frozen=True)
class Launches:
    """One rank's rows, by their starts or else as in the file. Columns keep a million small."""

    groups: tuple[RowGroup, ...] = ()
    group_indices: Sequence[int] = ()
    starts_us: Sequence[float] = ()  # since the file's first row; infinite where there is none
    durations_us: Sequence[float] = ()
    # Each is a step and a stream, empty if not recorded, and whether a captured graph launched it.
    contexts: tuple[tuple[str, str, bool], ...] = ()
    context_indices: Sequence[int] = ()

    @property
    def steps(self) -> tuple[str, ...]:
        """List the steps that the profile names."""
        return tuple(dict.fromkeys(step for step, *_ in self.contexts if step))

    def __len__(self) -> int:
        return len(self.durations_us)
