"""A stored entry in place of an input file, for a kernel that no file describes."""

import re

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import find_chip
from tilefwk.cache.entry import Entry
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.keys import problem_of
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries
from tilefwk.storage.inventory import Selection, list_entries
from tilefwk.upkeep.states import EntryStates
from tilefwk.workload import Workload

_MOST_SHOWN = 5


def stored_workload(
    database: Database, selector: str, soc: str | None
) -> tuple[Workload, Target] | None:
    """Find a stored kernel by the start of its hash, or by its name or that name's first words.

    None if no entry matches.
    """
    chip_name, rows = soc and find_chip(soc).name, []
    if re.fullmatch("[0-9a-f]{4,16}", selector):
        rows = list_entries(database, Selection(hash_prefix=selector), _MOST_SHOWN + 1)
    if not rows and re.fullmatch(r"[A-Za-z_]\w*( .*)?", selector):
        named = list_entries(database, Selection(soc=chip_name or None, name_part=selector), None)
        rows = [row for row in named if f"{row['name']} ".startswith(f"{selector} ")]
    if rows[1:]:
        shown = ", ".join(f"{row['hash']} ({row['name'][:60]})" for row in rows[:_MOST_SHOWN])
        fix = f"give a hash: {shown}{', ...' * (len(rows) > _MOST_SHOWN)}"
        raise InputError(f"several stored entries match {selector[:60]!r}", fix)
    for entry in read_entries(database, [row["hash"] for row in rows]).values():
        if not isinstance(entry, Entry):
            raise entry
        op, target = problem_of(entry, EntryStates(database).calibration_of(entry))
        return Workload(target.chip, (op,), places=("",)), target
    return None
