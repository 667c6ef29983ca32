"""What a template may offer beyond its core. It inherits those that it has, and callers ask.

`space.TilingSpace` is one more: a space that the two PGO algorithms can walk.
"""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.bank_file import BankRecord
from tilefwk.kinds.languages import TileSetting
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.template import OpT, Template
from tilefwk.sim.constants import Constants
from tilefwk.sim.engine import simulate
from tilefwk.sim.program import Program, Simulation
from tilefwk.space import Candidates, Tiling, as_candidates

Array: TypeAlias = NDArray[Any]

log = logging.getLogger(__name__)


class Modelled(Template[OpT]):
    """A cost model.

    Its methods take the constants as an argument, so that a fit can time one template under many
    sets of them: cache geometry, never times.
    """

    @abstractmethod
    def batch_time_us(self, candidates: Candidates, constants: Constants) -> Floats:
        """The closed-form time of each legal candidate, from the stage costs of `program`."""

    @abstractmethod
    def program(self, launch: LaunchRecord, constants: Constants) -> Program:
        """The work that these bytes give each core. Never solves or splits anew."""

    @abstractmethod
    def bound_us(self) -> float:
        """The roofline at the chip's peak rates: no tiling is simulated faster."""

    def times_under_us(self, tiling: Tiling, constant_sets: Sequence[Constants]) -> list[float]:
        """The closed-form time of one legal tiling under each set of constants."""
        row = as_candidates([tiling])
        return [float(self.batch_time_us(row, constants)[0]) for constants in constant_sets]

    def simulate(self, launch: LaunchRecord) -> Simulation:
        """The one simulation behind every reported figure."""
        return simulate(self.program(launch, self.constants))

    @property
    def default_is_extrapolated(self) -> bool:
        """Whether the default's time rests on too few timings to rule out a gain of none."""
        return False

    @property
    def guesses(self) -> tuple[str, ...]:
        """Return a sentence for each reason why no published timing bears out this op's time."""
        return ()

    def reference_tilings(self) -> dict[str, Tiling]:
        """Other tilings that the vendor offers, by name; their gain is not ours to claim."""
        return {}


class TilingBytes(Template[OpT]):
    """A launch as the vendor's protocol builds it: tiling struct, workspace, tiling key and log."""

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

    @abstractmethod
    def faults(self, launch: LaunchRecord) -> list[str]: ...

    def args_format(self) -> str:
        return plain_args_format(len(self.inputs), len(self.outputs))

    def struct_fields(self, launch: LaunchRecord) -> dict[str, int]:
        """Fields of the tiling struct that `export --layout` may name beside the parameters."""
        return {}

    def launch(self, tiling: Tiling) -> LaunchRecord:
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


class Executable(TilingBytes[OpT]):
    """Execution in NumPy, as proof that a plan computes the right thing."""

    def sample_inputs(self, random: np.random.Generator) -> list[Array]:
        return [random.standard_normal(tensor.shape) for tensor in self.inputs]

    @abstractmethod
    def run_untiled(self, inputs: Sequence[Array]) -> list[Array]: ...

    @abstractmethod
    def run_tiled(self, launch: LaunchRecord, inputs: Sequence[Array]) -> list[Array]:
        """Core by core and tile by tile, as the bytes say; output never written stays NaN."""


class AutofuseTiled(Modelled[OpT]):
    """A kernel whose default tiling AutoFuse's flags can steer."""

    @property
    @abstractmethod
    def follows_thresholds(self) -> bool:
        """Whether AutoFuse would tile it with the solver that reads ATT's two thresholds."""

    @property
    @abstractmethod
    def fusion_passes(self) -> frozenset[str]:
        """The words of `--autofuse_enable_pass` without which AutoFuse would not compile it."""

    @abstractmethod
    def compiled_op(self) -> OpT:
        """The op as AutoFuse's kernel, where it is a stock operator now."""


class UserSpace(Template[OpT]):
    """A space that the user wrote, and that only a device can judge."""

    @property
    @abstractmethod
    def baselines(self) -> list[Tiling]:
        """The default tiling, then those that stand in for it if it does not run."""


class PyptoForm(Template[OpT]):
    @abstractmethod
    def pypto_setting(self, tiling: Tiling) -> TileSetting: ...


class TritonForm(Template[OpT]):
    @abstractmethod
    def triton_setting(self, tiling: Tiling) -> TileSetting: ...


class RequestOrder(Modelled[OpT]):
    """A kernel that is tuned by the order of its requests: the route `order`."""

    @abstractmethod
    def order(self, tiling: Tiling) -> tuple[int, ...]:
        """The requests' indices, in their new order."""

    @property
    @abstractmethod
    def path(self) -> str:
        """The name of the way in which the kernel deals this batch to its cores."""

    @abstractmethod
    def keys_per_core(self, tiling: Tiling) -> tuple[int, ...]: ...

    @abstractmethod
    def quick_tiling(self) -> tuple[Tiling, float]: ...

    @property
    @abstractmethod
    def interchangeable(self) -> list[Integers]:
        """Groups of positions whose requests may change places."""


class BankForm(Template[OpT]):
    """A kernel whose stock operator reads its tiling from a knowledge bank: the route `bank`."""

    @abstractmethod
    def knowledge(self, tiling: Tiling) -> dict[str, int]:
        """The tiling in the fields of the bank."""

    @abstractmethod
    def bank_record(self, tiling: Tiling) -> BankRecord:
        """Those fields under this op's key. Ask `record_faults` before a device sees it."""

    @abstractmethod
    def record_faults(self, record: BankRecord) -> list[str]:
        """Why the record is not safe for every product that has this op's key; empty if it is."""

    @abstractmethod
    def sharers(self) -> tuple[list[OpT], list[dict[str, int]]]:
        """Returns what its record would serve: each of these ops, at each of these sizes."""

    @abstractmethod
    def canary(self) -> Tiling:
        """A safe tiling so slow that a run shows whether the operator has read its record."""


@cache
def plain_args_format(inputs: int, outputs: int) -> str:
    """The address of each input and output, then the workspace's, then the tiling data."""
    tensors = [*(f"i{at}" for at in range(inputs)), *(f"o{at}" for at in range(outputs))]
    return "".join(f"{{{name}*}}" for name in tensors) + "{ws*}{t}"
