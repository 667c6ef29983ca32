"""The public Python functions. Each imports its machinery when called, to keep start-up short."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from tilefwk.base.errors import InputError, MissError
from tilefwk.base.hardware import find_chip
from tilefwk.base.keywords import takes
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import parse_op
from tilefwk.serving.plans.results import Report
from tilefwk.serving.targets import require_workload, resolve_setup
from tilefwk.tuning.options import TuneOptions
from tilefwk.tuning.server.options import ServerOptions
from tilefwk.workload import Workload

if TYPE_CHECKING:
    from tilefwk.serving.lookup import TilingCache
    from tilefwk.tuning.calibrate.calibration import CalibrationReport
    from tilefwk.tuning.server.result import ServerResult
    from tilefwk.tuning.workers import Pool

Settings = Mapping[str, object]


def make_op(**fields: Any) -> Op:
    """One op, from the fields that it has in a workload file."""
    return parse_op(fields)


def make_workload(ops: Iterable[Op], soc: str) -> Workload:
    """A workload without a file, from ops that `make_op` made."""
    listed = (ops,) if isinstance(ops, Op) else tuple(ops)
    if not all(isinstance(op, Op) for op in listed):
        raise InputError("these are not all ops", "make each with tilefwk.make_op", "ops")
    places = tuple(f"ops[{index}]" for index in range(len(listed)))
    return Workload(find_chip(soc), listed, places=places, soc_text=soc)


def estimate(
    workload: Workload, *, settings: Settings | None = None, calibration: str | None = None
) -> Report:
    """Time the default, or pinned, tilings. It touches no database."""
    from tilefwk.serving.reporting import estimate_workload

    return estimate_workload(workload, resolve_setup(settings, calibration).target_for(workload))


def replay(
    workload: Workload,
    *,
    strict: bool = False,
    execute: bool = False,
    url: str | None = None,
    read_only: bool = False,
    settings: Settings | None = None,
    calibration: str | None = None,
    toolchain: str | None = None,
) -> Report:
    """Serve every kernel from the store, with its bytes checked again. It never searches.

    `strict` raises MissError if any kernel has no exact entry. `execute` also runs each plan in
    NumPy and compares it with the untiled result.
    """
    from tilefwk.serving.replay import replay_workload
    from tilefwk.storage.database import Database

    target = resolve_setup(settings, calibration, toolchain).target_for(workload)
    with Database(url, read_only=read_only) as database:
        report = replay_workload(workload, target, database, run_in_numpy=execute)
    if strict:
        require_hits(report)
    return report


def require_hits(report: Report) -> None:
    if missed := report.missed:
        count = len(report.kernels) + len(report.untimed)
        names = ", ".join(missed[:3]) + (", ..." if missed[3:] else "")
        raise MissError(
            f"the cache lacks {len(missed)} of {count} kernel{'s' * (count != 1)} ({names}); "
            "run `tilefwk tune` on this input, or `tilefwk cache why` to see what differs"
        )


@takes(TuneOptions)
def tune(
    workload: Workload,
    *,
    direct: bool = False,
    url: str | None = None,
    settings: Settings | None = None,
    calibration: str | None = None,
    toolchain: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Unpack[TuneOptions],
) -> Report:
    """Tune every kernel that the store lacks, as a Prefect flow unless `direct` is set.

    `trials`, `evaluations` and `seconds` are budgets for each kernel. `settings` are AutoFuse's,
    by flag name; they outrank AUTOFUSE_FLAGS and AUTOFUSE_DFX_FLAGS. `dask` is the address of a
    Dask scheduler, whose workers then search. `measure` and `check` are commands or callables that
    time a tiling on the device and judge its result; docs/measuring.md has them and their options.
    `on_device` measures stock operators through torch_npu in their place.
    """
    from tilefwk.tuning.workers import run_here, worker_pool

    with ExitStack() as stack:
        pool: Pool | None = stack.enter_context(worker_pool(options))
        from tilefwk.storage.database import Database
        from tilefwk.tuning.pending import pending_work
        from tilefwk.tuning.run import run_tune

        database = stack.enter_context(Database(url, upgrades=True))
        pending = pending_work(workload, database, options, settings, calibration, toolchain)
        if pending.is_cached:
            return run_tune(pending, database)
        if progress and pending.kernels_to_search:
            progress(0, pending.kernels_to_search)  # workers and servers take seconds to start
        if (address := options.get("dask")) is not None:
            from tilefwk.flows.dask_pool import dask_pool

            pool = stack.enter_context(dask_pool(address))
        if direct:
            return run_tune(pending, database, pool.run if pool else run_here, progress)
        from tilefwk.flows.launch import tune_in_flow

        return tune_in_flow(pending, database, pool, progress)


@takes(ServerOptions)
def tune_server(
    script: str | Path,
    soc: str | None = None,
    *,
    direct: bool = False,
    url: str | None = None,
    toolchain: str | None = None,
    progress: Callable[[str], None] = lambda line: None,
    **options: Unpack[ServerOptions],
) -> "ServerResult":
    """Search the settings of the server that a script starts, as a flow unless `direct` is set.

    It runs the script. `traffic` and `clients` are required; docs/guides/tune-server.md has all
    options. `progress` gets a line before the first start, and one after each.
    """
    from tilefwk.storage.database import Database
    from tilefwk.tuning.server.tune import prepare, run_server_tune

    prepared = prepare(Path(script), soc, toolchain, options)
    with Database(url, upgrades=True) as database:
        if direct or prepared.finished(database):
            return run_server_tune(prepared, database, progress)
        from tilefwk.flows.launch import tune_server_in_flow

        return tune_server_in_flow(prepared, database, progress)


def fit_calibration(
    *workloads: Workload,
    name: str | None = None,
    url: str | None = None,
    settings: Settings | None = None,
    toolchain: str | None = None,
) -> "CalibrationReport":
    """Fit the cost model to these workloads' measured times, and the store's for their chips.

    The kinds that it predicts better are saved under `name`, by default that of the chip.
    """
    from tilefwk.storage.database import Database
    from tilefwk.tuning.calibrate.observations import calibrate

    workloads = tuple(map(require_workload, workloads))
    with Database(url, read_only=True) as database:
        return calibrate(workloads, name, resolve_setup(settings, "", toolchain), database)


def open_cache(
    url: str | None = None,
    *,
    read_only: bool = False,
    settings: Settings | None = None,
    calibration: str | None = None,
    toolchain: str | None = None,
) -> "TilingCache":
    """The store for serving: `open_cache().lookup(op, soc)`. `read_only` queues no miss."""
    from tilefwk.base.home import database_url
    from tilefwk.serving.lookup import TilingCache

    setup = resolve_setup(settings, calibration, toolchain)
    return TilingCache(url or database_url(), read_only, setup)
