"""`cache prune|export|import|upgrade`, and the options that select entries."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilefwk.base.errors import InputError, suggest
from tilefwk.cli import options
from tilefwk.cli.output import print_json

if TYPE_CHECKING:
    from tilefwk.storage.inventory import Selection

Kind = Annotated[str | None, typer.Option("--kind", metavar="KIND", help="Only this op kind.")]
OnlySoc = Annotated[str | None, typer.Option("--soc", metavar="NAME", help="Only this chip.")]
NamePart = Annotated[
    str | None, typer.Option("--name", metavar="TEXT", help="Only names that hold this text.")
]
_SECONDS_PER_DAY = 86_400


def selection(kind: str | None, soc: str | None, name: str | None) -> "Selection":
    from tilefwk.base.hardware import find_chip
    from tilefwk.kinds.registry import kind_names
    from tilefwk.storage.database import Database
    from tilefwk.storage.inventory import Selection, list_entries

    kinds = kind_names()
    if kind and kind not in kinds:
        with Database(read_only=True) as database:
            if not list_entries(database, Selection(kind), 1):
                raise InputError(f"unknown kind {kind!r}", suggest(kind, kinds), "--kind")
    return Selection(kind, soc and find_chip(soc).name, name)


def prune(
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Only entries last tuned before.")
    ] = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Only entries of a model or calibration that is gone.")
    ] = False,
    damaged: Annotated[bool, typer.Option("--damaged", help="Only what `verify` finds.")] = False,
    kind: Kind = None,
    soc: OnlySoc = None,
    name: NamePart = None,
    measured: Annotated[
        bool, typer.Option("--measured", help="Do not spare entries measured on a device.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and remove nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove entries. A kernel stays for as long as a remaining graph calls it.

    Example: tilefwk cache prune --older-than 90 --dry-run
    """
    from tilefwk.storage.database import Database
    from tilefwk.upkeep import pruning

    if older_than is None and not (stale or damaged or kind or soc or name):
        fix = "give --stale, --damaged, --kind, --soc, --name or --older-than (0 selects all)"
        raise InputError("nothing is selected", fix)
    before = None if older_than is None else time.time() - older_than * _SECONDS_PER_DAY
    chosen = replace(selection(kind, soc, name), updated_before=before)
    with Database(read_only=dry_run) as database:
        pruned = pruning.prune(
            database, chosen, stale=stale, damaged=damaged, measured=measured, dry_run=dry_run
        )
    if as_json:
        print_json(asdict(pruned))
        return
    print(f"Entries {'to remove' if dry_run else 'removed'}: {len(pruned.removed)}.")
    if pruned.kept_for_graphs:
        print(f"Kept, since a graph calls them: {pruned.kept_for_graphs}.")
    if pruned.kept_as_measured:
        print(f"Kept, since they were measured (see --measured): {pruned.kept_as_measured}.")
    if pruned.kept_as_unknown:
        print(f"Kept, since they are unknown to this version: {pruned.kept_as_unknown}.")


def export_command(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The file to write.")],
    kind: Kind = None,
    soc: OnlySoc = None,
    name: NamePart = None,
) -> None:
    """Write entries to one file, for a machine that cannot reach this store.

    Example: tilefwk cache export tuned.bundle --soc 910B4
    """
    from tilefwk.storage.database import Database
    from tilefwk.upkeep.bundles import export_bundle

    with Database(read_only=True) as database:
        written = export_bundle(database, selection(kind, soc, name), bundle)
    print(f"Entries written to {bundle}: {written}.")


def import_command(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="From `cache export`.")],
    as_json: options.Json = False,
) -> None:
    """Check a bundle's entries and merge them in. Of two for one kernel, the better stays.

    Example: tilefwk cache import tuned.bundle
    """
    from tilefwk.storage.database import Database
    from tilefwk.upkeep.bundles import import_bundle

    with Database(upgrades=True) as database:
        counts = import_bundle(database, bundle)
    if as_json:
        print_json(counts)
        return
    print("Entries: {added} added, {improved} improved, {kept} already as good.".format(**counts))
    if counts["wrong"]:
        print(f"Left out, since their tiling is known to give a wrong result: {counts['wrong']}.")
    if counts["unknown"]:
        print(f"Taken unchecked, since their kind is unknown to this version: {counts['unknown']}.")


def upgrade(as_json: options.Json = False) -> None:
    """Bring the store to this release's format, and keep a copy of a SQLite file.

    Older releases cannot use the store afterwards, so upgrade the servers that share it first.

    Example: tilefwk cache upgrade
    """
    from tilefwk.storage.database import Database

    with Database() as database:
        if not database.exists():
            fix = "check TILEFWK_HOME or TILEFWK_DB"
            raise InputError(f"there is no store at {database.name}", fix)
        done = database.upgrade()
    if as_json:
        print_json(
            {"store": database.name, "upgraded": bool(done)} | (asdict(done) if done else {})
        )
    elif done:
        print(f"Done: {done}.")
    else:
        print(f"The store {database.name} already has this release's format.")
