"""What became of each config of a kernel whose space is the user's list."""

from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Literal

from rich.table import Table

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED, canonical_json
from tilefwk.kinds.protocols import ListedSpace
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Apply
from tilefwk.report.text import table_of, tiling_text, time_text
from tilefwk.serving.plans.keys import measurements_hash, problem_of
from tilefwk.space import TilingFields
from tilefwk.storage.database import Database
from tilefwk.storage.measurements import read_measurements


@dataclass(frozen=True)
class ConfigResult:
    tiling: TilingFields
    status: Literal["winner", "timed", "out", "untried"]
    runs: int
    time_us: float | None  # the median of all its runs; the winner's gain rests on paired ones
    reason: str | None  # why it is out


def config_results(
    database: Database, op: Op, target: Target, winner: TilingFields | None
) -> tuple[ConfigResult, ...]:
    """List what became of each config, in the user's order.

    The list is empty for any other kind of kernel.
    """
    if op.has_model or not isinstance(template := template_for(op, target), ListedSpace):
        return ()
    stored = read_measurements(database, measurements_hash(op, target))
    by_fields = {canonical_json(each.tiling): each for each in stored}
    results, listed = [], template.listed()
    if not template.is_whole_list:
        listed += [(each.tiling, None) for each in stored if (each.tiling, None) not in listed]
    for fields, reason in listed:
        known = None if reason else by_fields.get(canonical_json(fields))
        times_us, reason = (known.all_samples_us, known.failure) if known else ([], reason)
        time_us = median(times_us) if times_us and not reason else None
        is_winner = fields == winner and not reason
        results.append(
            ConfigResult(
                fields,
                "out" if reason else "winner" if is_winner else "timed" if times_us else "untried",
                len(times_us),
                time_us,
                reason,
            )
        )
    return tuple(results)


def listed_entry(database: Database, entry: Entry) -> tuple[Apply, tuple[ConfigResult, ...]] | None:
    """The route and the configs of a stored entry, if it has a list of them."""
    with suppress(DamagedEntryError, InputError):
        if entry.key.timing == MEASURED:
            op, target = problem_of(entry)
            if configs := config_results(database, op, target, entry.tiling):
                return template_for(op, target).apply, configs
    return None


def configs_table(configs: tuple[ConfigResult, ...]) -> Table:
    return table_of(
        [
            {
                "config": tiling_text(each.tiling) or "unchanged",
                ">runs": str(each.runs),
                ">us": time_text(each.time_us),
                "result": f"out: {each.reason}" if each.reason else each.status,
            }
            for each in configs
        ]
    )
