"""The tiling template: one way to tile one op on one chip.

The steps follow the vendor's protocol: read shapes and platform (the constructor), the capability
test (`declines`), then op tiling, workspace, tiling key and log (`launch`).
"""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilefwk.arithmetic import Floats
from tilefwk.cache.launch import LaunchRecord
from tilefwk.ops.languages import TileSetting, no_form
from tilefwk.ops.record import Op, Tensor
from tilefwk.ops.target import Target
from tilefwk.sim.constants import Constants
from tilefwk.sim.engine import simulate
from tilefwk.sim.program import Program, Simulation
from tilefwk.space import Candidates, Tiling, TilingSpace

OpT = TypeVar("OpT", bound=Op)
Baseline: TypeAlias = Literal["vendor", "stand-in", "user"]
Apply: TypeAlias = Literal["flags", "own-kernel", "rebuild", "none"]
Array: TypeAlias = NDArray[Any]

log = logging.getLogger(__name__)


@cache
def plain_args_format(inputs: int, outputs: int) -> str:
    """The address of each input and output, then the workspace's, then the tiling data."""
    tensors = [*(f"i{at}" for at in range(inputs)), *(f"o{at}" for at in range(outputs))]
    return "".join(f"{{{name}*}}" for name in tensors) + "{ws*}{t}"


class Template(TilingSpace, Generic[OpT]):
    """Constructing one is cheap, and raises InputError for an op that no template could tile.

    Timing methods take the constants as an argument, so that a fit can time one template under
    many sets of them: cache geometry, never times.
    """

    def __init__(self, op: OpT, target: Target, constants: Constants) -> None:
        self.op, self.chip, self.config, self.constants = op, target.chip, target.config, constants

    def declines(self) -> str | None:
        """Why this template does not apply, so that the next one is tried; None if it does."""
        return None

    # The baseline

    @property
    @abstractmethod
    def baseline(self) -> Baseline:
        """Whether `default_tiling` is the vendor's own rule, a rule of ours, or the user's."""

    @property
    @abstractmethod
    def apply(self) -> Apply:
        """How a tuned tiling takes effect."""

    @abstractmethod
    def default_tiling(self) -> Tiling:
        """Always legal, and independent of the constants."""

    @property
    def follows_thresholds(self) -> bool:
        """Whether `default_tiling` comes from the solver that reads ATT's two thresholds."""
        return False

    def reference_tilings(self) -> dict[str, Tiling]:
        """Other tilings that the vendor offers, by name; their gain is not ours to claim."""
        return {}

    @abstractmethod
    def complete(self, given: Mapping[str, int]) -> Tiling:
        """Keep the given parameters and choose the others, legally where that is possible."""

    def adapt(self, given: Mapping[str, int]) -> Tiling:
        """A neighbour's parameters, made to suit this shape. The caller checks the result."""
        return self.complete(given)

    # Tiling bytes

    @property
    @abstractmethod
    def inputs(self) -> tuple[Tensor, ...]: ...

    @property
    @abstractmethod
    def outputs(self) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def tiling_data(self, tiling: Tiling) -> bytes:
        """The kernel's tiling struct: whole 32-bit words, in the vendor's layout where known."""

    @abstractmethod
    def block_dim(self, tiling: Tiling) -> int: ...

    @abstractmethod
    def workspace_bytes(self, tiling: Tiling) -> int: ...

    @abstractmethod
    def tiling_key(self, tiling: Tiling) -> int: ...

    def args_format(self) -> str:
        return plain_args_format(len(self.inputs), len(self.outputs))

    def launch(self, tiling: Tiling) -> LaunchRecord:
        """The launch record of a legal tiling."""
        data = self.tiling_data(tiling)
        record = LaunchRecord(
            self.tiling_key(tiling),
            self.block_dim(tiling),
            self.workspace_bytes(tiling),
            self.args_format(),
            data,
        )
        if log.isEnabledFor(logging.DEBUG):
            words = " ".join(map(str, np.frombuffer(data, "<i4")))
            log.debug("%s: tiling key %d, words %s", self.op.label, record.tiling_key, words)
        return record

    @abstractmethod
    def faults(self, launch: LaunchRecord) -> list[str]:
        """From the bytes alone: each broken limit, and any work left out or done twice.

        Bears any bytes, and is quick at any size. The methods below may assume that it is empty.
        """

    # Exports

    def struct_fields(self, launch: LaunchRecord) -> dict[str, int]:
        """Fields of the tiling struct that `export --layout` may name beside the parameters."""
        return {}

    def pypto_setting(self, tiling: Tiling) -> TileSetting:
        return no_form(self.op.kind, "PyPTO")

    def triton_setting(self, tiling: Tiling) -> TileSetting:
        return no_form(self.op.kind, "Triton")

    # Time

    @abstractmethod
    def batch_time_us(self, candidates: Candidates, constants: Constants) -> Floats:
        """The closed-form time of each legal candidate, from the stage costs of `program`."""

    @abstractmethod
    def program(self, launch: LaunchRecord, constants: Constants) -> Program:
        """The work that these bytes give each core. Never solves or splits anew."""

    @abstractmethod
    def bound_us(self) -> float:
        """The roofline at the chip's peak rates: no tiling is simulated faster."""

    def simulate(self, launch: LaunchRecord) -> Simulation:
        """The one timer behind every reported figure."""
        return simulate(self.program(launch, self.constants))

    # Execution in NumPy, as proof that a plan computes the right thing

    def sample_inputs(self, random: np.random.Generator) -> list[Array]:
        return [random.standard_normal(tensor.shape) for tensor in self.inputs]

    @abstractmethod
    def run_untiled(self, inputs: Sequence[Array]) -> list[Array]: ...

    @abstractmethod
    def run_tiled(self, launch: LaunchRecord, inputs: Sequence[Array]) -> list[Array]:
        """Core by core and tile by tile, as the bytes say; output never written stays NaN."""
