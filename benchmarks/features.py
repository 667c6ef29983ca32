"""Each feature through each interface, at the usual size and at ten times that, the worst first.

The inputs come from a new seed in each run. BENCH_SEED repeats the one that the rows name.
"""

import json
import os
import random
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.comparing import SOC, Row, duration
from benchmarks.kernels import distinct_kernels
from benchmarks.processes import TILEFWK, Finished, first_tune, run, write_workload
from benchmarks.scaling import write_rows
from tilefwk.flows.address import new_login
from tilefwk.flows.server import listening, starting_server
from tilefwk.workload.server.traffic import chat_requests

GROWTH = 10
Timed = Iterator[tuple[str, Finished]]  # each under a name that states its size
_ROOT = Path(__file__).resolve().parents[1]
_MODEL = _ROOT / "tilefwk" / "examples" / "Qwen3-32B"


class Session:
    """A user's folder and store, with inputs of `scale` times the usual size."""

    def __init__(self, folder: Path, scale: int, seed: int) -> None:
        self.folder, self.scale, self.seed = folder, scale, seed

    def command(self, *words: object, home: str = "home") -> Finished:
        return run(TILEFWK, *words, TILEFWK_HOME=str(self.folder / home))

    def program(self, name: str, *arguments: object) -> Finished:
        """Run a function of `programs.py` as a process of its own."""
        paths = os.pathsep.join(map(str, [_ROOT, _ROOT / "tests"]))
        words = sys.executable, "-m", "benchmarks.programs", name, *arguments
        return run(*words, TILEFWK_HOME=str(self.folder / "home"), PYTHONPATH=paths)


def ops(session: Session) -> Timed:
    count, folder = 100 * session.scale, session.folder
    kernels = distinct_kernels(2 * count, session.seed)
    tuned = write_workload(folder / "tuned.json", kernels[:count])
    untuned = write_workload(folder / "untuned.json", kernels[count:])
    for name, *arguments in (
        ("estimate", tuned),
        ("tune --direct", tuned),
        ("tune", tuned),  # from the store
        ("replay", tuned),
        ("replay --read-only", untuned),
        ("explain", tuned),
        ("report", tuned, "-o", folder / "report.html"),
        ("export", tuned),
        ("compare", tuned, untuned),
        ("cache list",),
        ("cache why", untuned),
        ("cache verify",),
        ("cache export", folder / "all.bundle"),
    ):
        yield f"`{name}` of {count:,} ops", session.command(*name.split(), *arguments)
    imported = session.command("cache", "import", folder / "all.bundle", home="other")
    yield f"`cache import` of {count:,} ops", imported
    yield f"Python: `replay` of {count:,} ops", session.program("replay", tuned)
    yield f"Python: lookups of {count:,} tuned ops", session.program("look_up", tuned)
    yield f"Python: lookups of {count:,} new ops", session.program("look_up", untuned)
    yield f"Dashboard: every page, on {count:,} ops", session.program("browse")
    with starting_server(listening(0, "port"), new_login(), is_private=False) as starting:
        variables = starting.once_started().variables
        yield f"Flow: `tune` of {count:,} ops", first_tune(tuned, **variables)


def scripts(session: Session) -> Timed:
    clients, requests = 24 * session.scale, 20_000 * session.scale
    script, traffic = session.folder / "serve.sh", session.folder / "traffic.csv"
    script.write_text(f"vllm serve {_MODEL} --tensor-parallel-size 4 --max-num-seqs {clients}\n")
    lines = (f"{prompt},{output}\n" for prompt, output in chat_requests(requests, session.seed))
    traffic.write_text("ContextTokens,GeneratedTokens\n" + "".join(lines))
    given = script, "--soc", "910B3"
    yield f"`explain` of a script for {clients} requests", session.command("explain", *given)
    tune = session.command("tune", *given, "--direct")
    yield f"`tune --direct` of a script for {clients} requests", tune
    explain = session.command("explain", *given, "--traffic", traffic, "--clients", 24)
    yield f"`explain` of a script with a log of {requests:,} requests", explain


def recordings(session: Session) -> Timed:
    steps = 10_000 * session.scale
    serve = session.program("serve", steps, session.seed)
    yield f"Plugin: {steps:,} steps ordered and recorded, with a stand-in engine", serve
    yield f"`explain` of a recording of {steps:,} steps", session.command("explain", "server:")
    tune = session.command("tune", "server:", "--direct")
    yield f"`tune --direct` of a recording of {steps:,} steps", tune
    yield f"Dashboard: every page, on a recording of {steps:,} steps", session.program("browse")


def profiles(session: Session) -> Timed:
    rows, ranks, folder = 30_000 * session.scale, 4 * session.scale, session.folder
    long = write_rows(folder, rows)
    for name, *arguments in (
        ("explain", long),
        ("compare", long, long),
        ("import", long, "-o", folder / "imported.yaml"),
    ):
        yield f"`{name}` of {rows:,} profile rows", session.command(name, *arguments, "--soc", SOC)
    short = write_rows(folder, 10_000)
    for rank in range(ranks):
        (own := folder / "ranks" / f"rank{rank}").mkdir(parents=True)
        shutil.copy(short, own)
    explain = session.command("explain", folder / "ranks", "--soc", SOC)
    yield f"`explain` of {ranks} ranks of 10,000 rows", explain


def batch_logs(session: Session) -> Timed:
    count, draw = 200 * session.scale, random.Random(session.seed)
    first = (_MODEL.parent / "decode-batches.jsonl").read_text().splitlines()[0]
    batches = ([draw.randint(128, 8192) for _ in range(32)] for _ in range(count))
    lines = [first, *(json.dumps({"q_lens": 1, "kv_lens": each}) for each in batches)]
    (log := session.folder / "batches.jsonl").write_text("\n".join(lines))
    yield f"`tune --direct` of a log of {count:,} batches", session.command("tune", log, "--direct")


def decorator(session: Session) -> Timed:
    shapes = 20 * session.scale
    for mode in ("tune", "lookup"):
        finished = session.program("launch", shapes, mode, session.seed)
        yield f"Decorator: {shapes} shapes in `{mode}` mode, with a stand-in device", finished


GROUPS = (ops, scripts, recordings, profiles, batch_logs, decorator)


def run_all() -> Iterator[Row]:
    seed = int(os.environ.get("BENCH_SEED") or random.randrange(10**6))
    run(TILEFWK, "demo", "--direct")  # compiles the bytecode
    usual, large = (list(_timed(scale, seed)) for scale in (1, GROWTH))
    most_seconds = max(each.cpu_seconds for _, each in large)
    most_bytes = max(each.peak_bytes for _, each in large)

    def burden(finished: Finished) -> float:
        return finished.cpu_seconds / most_seconds + finished.peak_bytes / most_bytes

    pairs = sorted(zip(large, usual, strict=True), key=lambda pair: -burden(pair[0][1]))
    for (name, ours), (_, tenth) in pairs:
        growth = max(ours.cpu_seconds / tenth.cpu_seconds, ours.peak_bytes / tenth.peak_bytes)
        measured = f"{_cost(ours)} / {_cost(tenth)}"
        yield Row(f"{name} / a tenth (seed {seed})", measured, growth, at_most=GROWTH)


def _timed(scale: int, seed: int) -> Timed:
    for group in GROUPS:
        with TemporaryDirectory() as folder:
            yield from group(Session(Path(folder), scale, seed))


def _cost(finished: Finished) -> str:
    return f"{duration(finished.cpu_seconds)}, {finished.peak_bytes / 1e6:.0f} MB"
