"""What a trial on live traffic found out about the order of requests."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from tilefwk.cache.key import MEASURED

_LIKE_TRAFFIC = 1.5  # the largest ratio in any of its figures


class TrialTraffic(NamedTuple):
    """What an order's gain depends on, as means over steps."""

    requests: float
    keys: float  # of a request
    longest_keys: float

    def is_like(self, other: "TrialTraffic") -> bool:
        pairs = zip(self, other, strict=True)
        return all(max(pair) <= _LIKE_TRAFFIC * min(pair) for pair in pairs)


@dataclass(frozen=True)
class Verdict:
    """The measured gain of a whole decode step, net of the plugin's own time."""

    gain: float | None  # None where too few steps were without a prefill
    gain_range: tuple[float, float] | None  # its 95% interval
    pairs: int
    steps: int
    decode_share: float  # of the trial's time, spent in the steps that the gain holds for
    own_us: float  # that the plugin took to order a step
    traffic: TrialTraffic
    ended_at: float

    @property
    def is_confirmed(self) -> bool:
        return bool(self.gain_range and self.gain_range[0] > 1)

    @property
    def sentence(self) -> str:
        outcome = f"The order is {'on' if self.is_confirmed else 'off'}"
        if self.gain is None or self.gain_range is None:
            return f"{outcome}: a trial of {self.steps:,} steps had too few without a prefill."
        low, high = self.gain_range
        return (
            f"{outcome}: it makes a decode step {self.gain:.3f}x as fast, measured over "
            f"{self.steps:,} steps (95% interval {low:.3f} to {high:.3f}). Decode steps take "
            f"{self.decode_share:.0%} of the time."
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "gain_range": self.gain_range and list(self.gain_range),
            "traffic": self.traffic._asdict(),
            "timing": MEASURED,
            "is_confirmed": self.is_confirmed,
        }


def verdicts_of(stored: Iterable[Mapping[str, Any]]) -> list[Verdict]:
    """Reads stored verdicts. A damaged one is left out, and so tried again."""
    verdicts = []
    for each in stored:
        with suppress(LookupError, TypeError, ValueError):
            gain = gain_range = None
            if each["gain"] is not None:
                gain, (low, high) = float(each["gain"]), each["gain_range"]
                gain_range = float(low), float(high)
            counts = int(each["pairs"]), int(each["steps"])
            costs = float(each["decode_share"]), float(each["own_us"])
            traffic = TrialTraffic(*(float(each["traffic"][name]) for name in TrialTraffic._fields))
            ended_at = float(each["ended_at"])
            verdicts.append(Verdict(gain, gain_range, *counts, *costs, traffic, ended_at))
    return verdicts
