"""How a model is deployed, which its config does not say."""

from dataclasses import dataclass

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_BATCH, MAX_SEQUENCE_TOKENS

MAX_CHIPS = 4096
_MAX_CHOICES = 64  # of batch sizes, and of context lengths


@dataclass(frozen=True)
class ServingShape:
    tensor_parallel: int = 1
    expert_parallel: int = 1
    w8a8: bool = False  # int8 weights, and activations quantised for each token
    batch_sizes: tuple[int, ...] = (1, 32)  # of decode steps
    context_lengths: tuple[int, ...] = (4096,)

    def __post_init__(self) -> None:
        for name, values, largest in (
            ("tensor-parallel size", (self.tensor_parallel,), MAX_CHIPS),
            ("expert-parallel size", (self.expert_parallel,), MAX_CHIPS),
            ("batch size", self.batch_sizes, MAX_BATCH),
            ("context length", self.context_lengths, MAX_SEQUENCE_TOKENS),
        ):
            if not 1 <= len(values) <= _MAX_CHOICES:
                raise InputError(f"there are {len(values)} {name}s", f"give 1 to {_MAX_CHOICES}")
            for value in values:
                if type(value) is not int or not 1 <= value <= largest:
                    fix = f"give a whole number from 1 to {largest}"
                    raise InputError(f"the {name} cannot be {value!r}", fix)
        smaller, larger = sorted((self.tensor_parallel, self.expert_parallel))
        if larger % smaller:
            problem = "the tensor-parallel and expert-parallel sizes do not share the same chips"
            raise InputError(problem, "make one a multiple of the other")
