"""Set the ranks of one run side by side: who waits in the collectives, for whom, and why."""

import statistics
import zlib
from array import array
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tilefwk.workload.record import Rank

_LEAST_LATE_SHARE = 0.01  # of a rank's time; ranks always differ a little


class Collectives:
    """One rank's collectives. Those with one name on several ranks are the same call."""

    def __init__(self) -> None:
        self._names, self._starts_ns, self._durations_us = array("q"), array("d"), array("d")

    def add(self, name: str, start_ns: int | None, duration_us: float) -> None:
        self._names.append(zlib.crc32(name.encode()))
        self._starts_ns.append(start_ns or 0)
        self._durations_us.append(duration_us)

    def calls(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return each one's id and duration. A graph repeats names, so the id counts repeats."""
        order = np.lexsort((self._starts_ns, self._names))
        names = np.asarray(self._names, np.int64)[order]
        repeats = np.arange(len(names)) - np.searchsorted(names, names)
        return names << 31 | repeats, np.asarray(self._durations_us)[order]


def waits_among(ranks: Sequence[Collectives]) -> tuple[list[float], list[float]]:
    """Return how long each rank waited, and how long the others waited for it.

    A collective ends on all ranks at once. The rank that came last spent the least time in it,
    which is the transfer; what the others spent beyond that is waiting.
    """
    ids, times_us = zip(*(each.calls() for each in ranks), strict=True)
    owners = np.repeat(np.arange(len(ranks)), list(map(len, ids)))
    durations_us = np.concatenate(times_us)
    distinct, calls = np.unique(np.concatenate(ids), return_inverse=True)
    least_us = np.full(len(distinct), np.inf)
    np.minimum.at(least_us, calls, durations_us)
    waits_us = durations_us - least_us[calls]
    caused_us = np.bincount(calls, waits_us)[calls] * (waits_us == 0)
    waited, caused = (np.bincount(owners, each, len(ranks)) for each in (waits_us, caused_us))
    return waited.round(6).tolist(), caused.tolist()


def late_rank(ranks: Sequence[Rank], caused_us: Sequence[float]) -> Rank | None:
    """Return the rank that the others wait for; without collectives, the one that works longest."""
    if len(ranks) < 2:
        return None
    if not any(rows.communicates for rank in ranks for rows in rank.groups):
        least_us = min(rank.compute_us for rank in ranks)
        caused_us = [rank.compute_us - least_us for rank in ranks]
    late_us, late = max(zip(caused_us, ranks, strict=True), key=lambda pair: pair[0])
    return late if late_us > _LEAST_LATE_SHARE * late.compute_us else None


def excess_by_type(late: Rank, ranks: Sequence[Rank]) -> dict[str, tuple[float, float]]:
    """Return each op type's time on the late rank and its median elsewhere, widest gap first."""
    own, theirs = _by_type(late), [_by_type(rank) for rank in ranks if rank is not late]
    pairs = {name: (own[name], statistics.median(each[name] for each in theirs)) for name in own}
    return dict(sorted(pairs.items(), key=lambda item: item[1][1] - item[1][0]))


def why_late(late: Rank, ranks: Sequence[Rank]) -> str:
    """Return a sentence that sets the late rank against the median of the others."""
    others = [rank for rank in ranks if rank is not late]
    compute_us = statistics.median(rank.compute_us for rank in others)
    idle_us = statistics.median(rank.idle_us for rank in others)
    waiting_us = statistics.median(rank.waiting_us for rank in others) - late.waiting_us
    extra_us, extra_idle_us = late.compute_us - compute_us, late.idle_us - idle_us
    if max(extra_us, extra_idle_us) <= max(waiting_us / 4, 0):
        return (
            f"Rank {late.rank} computes and idles about as long as the others, so it started "
            "later, or its share of the work changes from layer to layer."
        )
    if extra_idle_us > extra_us:
        return (
            f"Rank {late.rank} waits for its host: it idles for {late.idle_us:,.0f} us, "
            f"against {idle_us:,.0f} on the others."
        )
    worst, (own_us, usual_us) = next(iter(excess_by_type(late, ranks).items()))
    return (
        f"Rank {late.rank} computes for {late.compute_us:,.0f} us, against {compute_us:,.0f} on "
        f"the others. The largest difference is in {worst[:60]}: {own_us:,.0f} us against "
        f"{usual_us:,.0f}."
    )


def _by_type(rank: Rank) -> dict[str, float]:
    times_us: dict[str, float] = defaultdict(float)
    for rows in rank.groups:
        if not rows.communicates:
            times_us[rows.op_type] += rows.total_us
    return times_us
