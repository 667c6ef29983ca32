"""`cache list|show|stats|verify|why`, which only read. The others are in cache_upkeep.py."""

from dataclasses import asdict
from typing import Annotated, Any

import typer
from typing_extensions import Unpack

from tilefwk.base.errors import InputError, TilefwkError
from tilefwk.cli import cache_upkeep, options
from tilefwk.cli.options import takes_flags
from tilefwk.cli.output import print_json, show
from tilefwk.cli.request import Request
from tilefwk.workload.options import InputOptions

app = typer.Typer(
    help="Look into the store and look after it.\n\nExample: tilefwk cache stats",
    no_args_is_help=True,
)


@app.command("list")
def list_command(
    kind: cache_upkeep.Kind = None,
    soc: cache_upkeep.OnlySoc = None,
    name: cache_upkeep.NamePart = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="0 lists all.")] = 50,
    as_json: options.Json = False,
) -> None:
    """List the entries, newest first.

    Example: tilefwk cache list --kind attention --soc 910B4
    """
    from tilefwk.cache.entry import Entry
    from tilefwk.cache.key import timing_of
    from tilefwk.report.configs import listed_entry
    from tilefwk.report.stored_results import entry_rows_of
    from tilefwk.report.text import gain_text, table_of, time_text
    from tilefwk.storage.column_types import decode_json
    from tilefwk.storage.database import Database
    from tilefwk.storage.entries import read_entries
    from tilefwk.storage.inventory import list_entries
    from tilefwk.upkeep.states import UNKNOWN, EntryStates

    with Database(read_only=True) as database:
        rows = list_entries(database, cache_upkeep.selection(kind, soc, name), limit or None)
        hashes = [row["hash"] for row in rows]
        results = {each.result.hash: each.result for each in entry_rows_of(database, hashes)}
        rows = [row for row in rows if row["hash"] in results]  # a prune may run meanwhile
        entries = read_entries(database, hashes)
        states = EntryStates(database)
        sound = {name: each for name, each in entries.items() if isinstance(each, Entry)}
        lists = {name: listed_entry(database, each) for name, each in sound.items()}
    for row in rows:
        if listed := lists.get(row["hash"]):
            row |= {"apply": listed[0], "configs": list(map(asdict, listed[1]))}
        row["state"] = states.of_row(row)
        entry = entries.get(row["hash"])
        row["gain_range"] = (entry.gain_range or None) if isinstance(entry, Entry) else None
        result = results[row["hash"]]
        row |= {"is_tie": result.is_tie, "is_refuted": result.is_refuted, "route": result.route}
        row |= {"timing": timing_of(row["timer"]), "tiling": decode_json(row["tiling"])}
    if as_json:
        print_json({"entries": rows})
        return
    cells = [
        {
            "hash": row["hash"],
            "kernel": row["name"][:60],
            "soc": row["soc"],
            ">default us": time_text(row["default_us"]),
            ">tuned us": time_text(row["time_us"]),
            ">gain": gain_text(results[row["hash"]]),
            "timing": row["timing"] + ", unknown kind" * (row["state"] == UNKNOWN),
        }
        | ({"route": _route_text(row)} if any(lists.values()) else {})
        for row in rows
    ]
    more = [f"These are the newest {limit}; --limit 0 lists all."] * (len(rows) == limit)
    show(
        [table_of(cells, spare=[">default us"]), *more]
        if rows
        else ["No entries. `tilefwk tune` makes some."]
    )


def _route_text(row: dict[str, Any]) -> str:
    out = sum(each["status"] == "out" for each in row.get("configs", ()))
    return str(row.get("apply", "")) + (f", {out} of {len(row['configs'])} out" if out else "")


@app.command("show")
def show_command(
    hash_prefix: Annotated[str, typer.Argument(metavar="HASH", help="A hash, or its start.")],
    as_json: options.Json = False,
) -> None:
    """Show one entry: its problem, tiling, launch records and searches.

    Example: tilefwk cache show 3fa9
    """
    from tilefwk.cache.entry import Entry
    from tilefwk.report.configs import configs_table, listed_entry
    from tilefwk.report.entry import entry_fields, entry_lines
    from tilefwk.storage.database import Database
    from tilefwk.storage.entries import read_entries
    from tilefwk.storage.inventory import Selection, list_entries
    from tilefwk.storage.searches import read_searches

    with Database(read_only=True) as database:
        rows = list_entries(database, Selection(hash_prefix=hash_prefix), 2)
        if len(rows) != 1:
            problem = (
                f"{'several entries start' if rows else 'no entry starts'} with {hash_prefix!r}"
            )
            raise InputError(problem, "`tilefwk cache list` shows the whole hashes")
        ((function_hash, entry),) = read_entries(database, [rows[0]["hash"]]).items()
        if not isinstance(entry, Entry):
            raise TilefwkError(f"entry {function_hash} is damaged: {entry}; tune it again")
        fields = entry_fields(entry, read_searches(database, function_hash))
        listed = listed_entry(database, entry)
    fields |= {"apply": listed[0]} if listed else {}
    if as_json:
        print_json(fields | ({"configs": list(map(asdict, listed[1]))} if listed else {}))
    else:
        show(entry_lines(fields))
        show(("", configs_table(listed[1])) if listed else ())


@app.command()
def stats(as_json: options.Json = False) -> None:
    """Count the entries, the lookups and the queued misses.

    Example: tilefwk cache stats --json
    """
    from tilefwk.report.text import add_row, new_table, printable
    from tilefwk.serving.plans.kernel import MISSES
    from tilefwk.storage import inventory
    from tilefwk.storage.database import Database
    from tilefwk.storage.usage import read_counters
    from tilefwk.upkeep.states import CURRENT, STALE, UNKNOWN, EntryStates

    with Database(read_only=True) as database:
        groups, lookups = inventory.count_entries(database), inventory.count_lookups(database)
        queued, counters = inventory.count_queued_misses(database), read_counters(database)
        states = EntryStates(database)
    for group in groups:
        group["state"] = states.of_row(group)
        group["stale"] = group["state"] == STALE
    hits, misses = lookups.get("cache", 0), sum(lookups.get(source, 0) for source in MISSES)
    totals: dict[str, Any] = {
        "store": database.name,
        "entries": sum(group["entries"] for group in groups),
        "stale": sum(group["entries"] for group in groups if group["stale"]),
        "unknown": sum(group["entries"] for group in groups if group["state"] == UNKNOWN),
        "bytes": sum(int(group["bytes"]) for group in groups),
        "hit_rate": f"{hits}/{hits + misses}",
        "queued_misses": queued,
    }
    if as_json:
        print_json(totals | {"lookups": lookups, "counters": counters, "groups": groups})
        return
    table = new_table("soc", "kind", "timing", ">entries")
    for group in groups:
        timing = group["timer"] + f" ({group['state']})" * (group["state"] != CURRENT)
        add_row(table, group["soc"], group["kind"], timing, group["entries"])
    lines = [printable(f"{name.replace('_', ' ')}: {value}") for name, value in totals.items()]
    lines += [printable(f"{name}: {round(total, 1):,}") for name, total in counters.items()]
    show([*lines, "", table] if groups else lines)


@app.command()
def verify(as_json: options.Json = False) -> None:
    """Check every entry's checksum and legality, and replay it. Exits with 1 on a fault.

    Example: tilefwk cache verify
    """
    from tilefwk.report.text import printable
    from tilefwk.storage.database import Database
    from tilefwk.upkeep.verification import verify_store

    with Database(read_only=True) as database:
        found = verify_store(database)
    if as_json:
        print_json(asdict(found))
    else:
        for each in found.problems:
            print(printable(f"{each.hash} {each.name}: {each.what}"))
        print(
            f"Entries: {found.checked} checked, {len(found.problems)} damaged, {found.stale} stale."
        )
        if found.unknown:
            print(f"Kept, though unknown to this version of tilefwk: {found.unknown}.")
    if found.problems:
        raise TilefwkError(
            "the store has damaged entries; `tilefwk cache prune --damaged` removes them, "
            "and the next tune makes them again"
        )


@app.command()
@takes_flags(InputOptions)
def why(
    path: options.Input,
    soc: options.Soc = None,
    assignments: options.Set = None,
    calibration: options.Calibration = None,
    toolchain: options.Toolchain = None,
    as_json: options.Json = False,
    **inputs: Unpack[InputOptions],
) -> None:
    """For each kernel that misses, name the fields in which the nearest entry differs.

    Example: tilefwk cache why workload.yaml
    """
    from tilefwk.report.entry import miss_lines
    from tilefwk.serving.entry_reader import EntryReader
    from tilefwk.serving.plans.kernel import MISSES
    from tilefwk.serving.replay import served_plans
    from tilefwk.storage.database import Database
    from tilefwk.upkeep.why import miss_reasons

    request = Request(path, soc, inputs, assignments, calibration, toolchain)
    workload = request.workload()
    target = request.target_for(workload)
    with Database(read_only=True) as database:
        plans = served_plans(workload, target, database, EntryReader(database, lends=False))
        served = zip(workload.ops, plans, strict=True)
        missed = [(op, plan.key) for op, plan in served if plan.source in MISSES]
        reasons = zip(missed, miss_reasons(database, missed), strict=True)
        misses = [(op.label, reason) for (op, _), reason in reasons]
    if as_json:
        print_json({"misses": [{"name": name} | asdict(reason) for name, reason in misses]})
        return
    show(line for name, reason in misses for line in miss_lines(name, reason))
    print(f"Kernels that miss: {len(misses)} of {len(workload.ops)}.")


app.command()(cache_upkeep.prune)
app.command("export")(cache_upkeep.export_command)
app.command("import")(cache_upkeep.import_command)
app.command()(cache_upkeep.upgrade)
