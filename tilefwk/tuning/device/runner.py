"""The seam of the device loop: whatever can run one candidate of one kernel is a `Runner`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilefwk.cache.key import canonical_json, digest
from tilefwk.kinds.template import Template
from tilefwk.space import Tiling, TilingFields


class RunFailedError(Exception):
    """One run gave no time. It costs that candidate, and never ends the tune.

    If the output was wrong, the message begins with `storage.measurements.WRONG_RESULT`.
    """

    @classmethod
    def of(cls, error: BaseException) -> "RunFailedError":
        return cls(f"raised {type(error).__name__}: {str(error)[:200]}")


@dataclass(frozen=True)
class Run:
    """What a runner is asked for, while the device is held for it."""

    tiling: Tiling
    device: str
    wants_check: bool  # false once this tiling's output has been judged in this tune
    to_beat_us: float
    """The best time so far. A run that is clearly slower may stop early and give its estimate.

    It is infinite for the baseline and in a confirmation, whose runs have to be whole.
    """
    locks: tuple[int, ...]  # open files; a child that inherits them holds the device if we die
    on_poll: Callable[[], None]  # to be called while waiting; it raises once the tune is stopped


@dataclass(frozen=True)
class Reading:
    time_us: float  # less is better
    is_checked: bool = False  # the output was judged, and is right
    figures: Mapping[str, float] = field(default_factory=dict)  # stored, but never compared
    warning: str = ""  # logged once


class Runner(ABC):
    program_digest = ""
    """Names what runs. Failures that were stored under another name are tried again."""
    check_digest = ""
    """Names the judge of outputs, if there is one. What another has judged is judged again."""
    is_in_process = False
    """Whether a crash takes this process with it, so that it must be recorded in advance."""

    def __init__(self, template: Template[Any]) -> None:
        self.template = template

    @abstractmethod
    def run(self, run: Run) -> Reading:
        """Runs one tiling once. Raises RunFailedError if that gives no time, or a wrong output."""

    def describe(self, tiling: Tiling) -> TilingFields:
        return self.template.describe(tiling)

    def candidate_hash(self, tiling: Tiling) -> str:
        """Returns what a tiling's runs are stored under. Tilings of one hash share their runs.

        It is taken from the launch's bytes; without a model, from the values, because a custom
        kernel's bytes shift when one of its lists grows.
        """
        if self.template.op.has_model:
            return digest(self.template.launch(tiling).to_bytes().hex())
        return digest(canonical_json(self.describe(tiling)))
