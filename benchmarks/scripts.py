"""A serve script with 3,000 real requests, and with ten times as many."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.comparing import REFERENCE, Row, ratio
from benchmarks.processes import TILEFWK, first_tune, run

_MODEL = Path(__file__).parents[1] / "examples/Qwen3-32B"


def run_all() -> Iterator[Row]:
    trace = REFERENCE / "data/traffic/conversation_trace.jsonl"
    with TemporaryDirectory() as folder:
        script, longer = Path(folder, "serve.sh"), Path(folder, "longer.jsonl")
        script.write_text("vllm serve Qwen/Qwen3-32B --tensor-parallel-size 4")
        longer.write_text(10 * trace.read_text())
        words = ("--soc", "910B3", "--model", str(_MODEL), "--clients", "64", "--traffic")
        small = run(TILEFWK, "explain", script, *words, trace)
        large = run(TILEFWK, "explain", script, *words, longer)
        tuning = first_tune(script, "--direct", *words, str(trace)).cpu_seconds
    seconds, more = small.cpu_seconds, large.cpu_seconds
    yield Row("CPU seconds of `explain` of a script with 3,000 requests", "", seconds, at_most=5)
    yield Row("The same of `tune --direct`", "", tuning, at_most=30)
    yield ratio("`explain` of a script with 30,000 requests / 3,000", more, seconds, at_most=11)
    peaks = f"{large.peak_bytes / 1e6:.0f} MB / {small.peak_bytes / 1e6:.0f} MB"
    yield Row("Its peak memory", peaks, large.peak_bytes / small.peak_bytes, at_most=11)
