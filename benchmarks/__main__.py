"""Runs the comparisons, and prints a table of all their rows. Exits with 1 on a miss."""

import argparse
import os
import sys
from collections.abc import Iterator
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

from benchmarks.comparing import REFERENCE, Row, print_table

PARTS = {
    "features": "features:run_all",
    "release": "last_release:run_all",
    "yaml": "last_release:yaml_reading",
    "candidates": "search_quality:speed",
    "search": "search_quality:default_speed",
    "open": "store_opening:run",
    "exact": "lookups:exact",
    "split": "splitter:run",
    "ragged": "lookups:ragged",
    "custom": "lookups:custom",
    "autotune": "autotuning:run",
    "writer": "long_running:beside_a_writer",
    "memory": "long_running:memory",
    "neighbors": "drifting_stream:run",
    "order": "request_order:gains",
    "swaps": "request_order:streams",
    "plugin": "request_order:plugin",
    "ordered": "request_order:agreement",
    "ordering": "request_order:speed",
    "profile": "commands:profile",
    "parallel": "commands:parallel",
    "waiting": "commands:waiting",
    "script": "scripts:run_all",
    "scaling": "scaling:run_all",
    "ranks": "scaling:ranks",
    "quality": "search_quality:quality",
    "warm": "device_runs:warm_starts",
    "misleading": "device_runs:misleading_shapes",
    "drift": "device_runs:false_winners",
    "devices": "device_runs:several_devices",
    "settings": "server_settings:beside_peers",
    "flat": "server_settings:false_winners",
    "spaces": "recorded_spaces:run",
    "validation": "recorded_spaces:validation",
    "synthetic": "synthetic_spaces:run",
    "stages": "ablation:simulated",
    "samplers": "ablation:recorded",
}
_USER_SETTINGS = ("TILEFWK_", "AUTOFUSE_", "PREFECT_", "PYTHONDONTWRITEBYTECODE")


def rows(names: list[str]) -> Iterator[Row]:
    for name in names:
        yield from resolve_name(f"benchmarks.{PARTS[name]}")()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no part is named {min(unknown)}; choose from {', '.join(PARTS)}")
    if not REFERENCE.is_dir():
        parser.error(f"the profiles, recorded spaces and peer adapter are not in {REFERENCE}")
    for name in [name for name in os.environ if name.startswith(_USER_SETTINGS)]:
        del os.environ[name]
    with TemporaryDirectory() as home:
        os.environ |= {"TILEFWK_HOME": home, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        return 1 if print_table(rows(names)) else 0


if __name__ == "__main__":
    sys.exit(main())
