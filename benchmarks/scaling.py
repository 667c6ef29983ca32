"""Ten times the kernels, the profile rows or the context length."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.comparing import SOC, Row, ratio
from benchmarks.kernels import distinct_kernels
from benchmarks.processes import P01, TILEFWK, Finished, first_tune, run, write_workload


def tune_kernels(folder: Path, count: int) -> Finished:
    return first_tune(write_workload(folder / "ops.json", distinct_kernels(count)), "--direct")


def estimate_kernels(folder: Path, count: int) -> Finished:
    return run(TILEFWK, "estimate", write_workload(folder / "ops.json", distinct_kernels(count)))


def write_rows(folder: Path, count: int) -> Path:
    """Write p01's rows over and over, as in a profile of many steps."""
    header, *rows = P01.read_text().splitlines(keepends=True)
    path = folder / "kernel_details.csv"
    with path.open("w") as file:
        file.write(header)
        file.writelines(rows[index % len(rows)] for index in range(count))
    return path


def estimate_rows(folder: Path, count: int) -> Finished:
    return run(TILEFWK, "estimate", write_rows(folder, count), "--soc", SOC)


def ranks() -> Iterator[Row]:
    with TemporaryDirectory() as name:
        folders = [Path(name, f"rank{rank}") for rank in range(16)]
        for folder in folders:
            folder.mkdir()
        first = write_rows(folders[0], 250_000)
        for folder in folders[1:]:
            shutil.copyfile(first, folder / first.name)
        one, sixteen = (run(TILEFWK, "explain", each, "--soc", SOC) for each in (first, name))
    peaks = f"{sixteen.peak_bytes / 1e6:.0f} MB / {one.peak_bytes / 1e6:.0f} MB"
    what = "Peak memory of `explain` on 16 ranks of 250,000 rows / on one"
    yield Row(what, peaks, sixteen.peak_bytes / one.peak_bytes, at_most=2)


def tune_context(folder: Path, tokens: int) -> Finished:
    heads = {"kind": "attention", "q_heads": 32, "kv_heads": 8, "head_dim": 128}
    prefill = heads | {"q_lens": tokens, "kv_lens": tokens, "sparse_mode": 3}
    decode = heads | {"q_lens": 1, "kv_lens": [tokens // share for share in range(1, 33)]}
    return first_tune(write_workload(folder / "ops.json", [prefill, decode]), "--direct")


def run_all() -> Iterator[Row]:
    peak_bytes = 0
    for what, command, size in (
        ("`tune --direct` of {:,} kernels", tune_kernels, 50),
        ("`estimate` of {:,} kernels", estimate_kernels, 1000),
        ("`estimate` of {:,} profile rows", estimate_rows, 50_000),
        ("`tune --direct` of prefill and decode at {:,} tokens", tune_context, 100_000),
    ):
        with TemporaryDirectory() as folder:
            small, large = (command(Path(folder), each) for each in (size, 10 * size))
        peak_bytes = max(peak_bytes, large.peak_bytes)
        yield ratio(
            f"{what.format(10 * size)} / {size:,}", large.seconds, small.seconds, at_most=11
        )
    yield Row("Peak memory of those runs, in GB", "", peak_bytes / 1e9, at_most=1)
