"""What a kind may offer beyond its core. A template inherits those that it has, and callers ask.

`space.TilingSpace` is one more: a space that the two PGO algorithms can walk.
"""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.base.dtypes import is_float
from tilefwk.cache.blobs import CacheValue
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.bank_file import BankRecord
from tilefwk.kinds.languages import TileSetting
from tilefwk.kinds.record import Op, Tensor
from tilefwk.kinds.template import OpT, Template
from tilefwk.sim.constants import Constants
from tilefwk.sim.engine import simulate
from tilefwk.sim.program import Program, Simulation
from tilefwk.sim.scheduler import Schedule
from tilefwk.space import Candidates, Tiling, TilingFields, as_candidates

Array: TypeAlias = NDArray[Any]
Draws: TypeAlias = "np.random.Generator"  # quoted, since NumPy loads `random` when it is named

_TOLERANCE = 1e-6  # both sides compute in float64, and differ only in the order of their sums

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

    def sample_inputs(self, random: Draws) -> list[Array]:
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
    def default_tiling_under(self, config: AutoFuseConfig) -> Tiling:
        """Return the default under other settings of the solver, with the same cases forced."""

    @abstractmethod
    def compiled_op(self) -> OpT:
        """The op as AutoFuse's kernel, where it is a stock operator now."""


class UserSpace(Template[OpT]):
    """A space that the user wrote, and that only a device can judge."""

    @property
    @abstractmethod
    def baselines(self) -> list[Tiling]:
        """The default tiling, then those that stand in for it if it does not run."""


class ListedSpace(Template[OpT]):
    """A space that is the user's own list of configs, such as a Triton kernel's."""

    is_whole_list = True
    """False for a space too large to list, of which views add whatever has run."""

    @abstractmethod
    def listed(self) -> list[tuple[TilingFields, str | None]]:
        """Every config in the user's order, each with the reason if it is never tried."""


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
        """Put those fields under this op's key. Ask `record_faults` before a device sees it."""

    @abstractmethod
    def record_faults(self, record: BankRecord) -> list[str]:
        """Why the record is not safe for every product that has this op's key; empty if it is."""

    @abstractmethod
    def sharers(self) -> tuple[list[OpT], list[dict[str, int]]]:
        """Returns what its record would serve: each of these ops, at each of these sizes."""

    @abstractmethod
    def canary(self) -> Tiling:
        """A safe tiling so slow that a run shows whether the operator has read its record."""


class Composition(Protocol):
    """One op's children on one target. Each child is an ordinary op, tuned and stored alone."""

    @property
    def kernels(self) -> tuple[Op, ...]:
        """One for each task."""

    @property
    def dependencies(self) -> tuple[tuple[int, ...], ...]:
        """List the earlier tasks that each task waits for."""

    @property
    def fusion_passes(self) -> frozenset[str]:
        """The words of `--autofuse_enable_pass` that it needs beyond those of its kernels."""

    def references(self) -> Mapping[str, "Composition"]:
        """Other ways to run the op, by name, as yardsticks."""

    def blobs(self, child_hashes: Sequence[str]) -> CacheValue:
        """The function that calls a child for each task."""

    def schedule(self, blobs: CacheValue, simulations: Mapping[str, Simulation]) -> Schedule:
        """Work out when each task runs, given the children's simulations by hash."""

    def execute(self, blobs: CacheValue, launches: Mapping[str, LaunchRecord]) -> None:
        """Raises DamagedEntryError if NumPy gives wrong numbers, and InputError if too large."""


@dataclass(frozen=True)
class TorchCall:
    """The call through which torch runs an op's stock operator, for `tune --on-device`."""

    form: Literal["product", "attention", "function"]  # the harness has a way to run each
    arguments: dict[str, Any]  # JSON values, which that way takes as keywords
    op: Op  # what torch then runs: never a kernel that AutoFuse compiles


def sample(tensor: Tensor, random: Draws) -> Array:
    """Return an input for the runs of an `Executable`."""
    if is_float(tensor.dtype):
        return random.standard_normal(tensor.shape)
    return np.asarray(random.integers(0, 2 if tensor.dtype == "bool" else 100, tensor.shape), float)


def agree(computed: Array, expected: Array) -> bool:
    """Compare a tiled run with an untiled one. An element never written is NaN, and differs."""
    return np.allclose(computed.ravel(), expected.ravel(), _TOLERANCE, _TOLERANCE)


@cache
def plain_args_format(inputs: int, outputs: int) -> str:
    """The address of each input and output, then the workspace's, then the tiling data."""
    tensors = [*(f"i{at}" for at in range(inputs)), *(f"o{at}" for at in range(outputs))]
    return "".join(f"{{{name}*}}" for name in tensors) + "{ws*}{t}"
