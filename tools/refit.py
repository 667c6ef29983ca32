"""Refit the shipped constants to the published timings. The same data gives the same files."""

import argparse
import json
from pathlib import Path

import timings

from tilefwk.kinds.registry import kind_named


def refit(kind: str, reference: Path) -> None:
    model = kind_named(kind).model
    fitted = {}
    for npu_arch, rows in timings.by_architecture(kind, reference):
        fitted[npu_arch] = timings.fit(rows)
        old = model.shipped[npu_arch]
        moved = {name: value for name, value in fitted[npu_arch].items() if value != old[name]}
        print(f"{kind}, NpuArch {npu_arch}, {len(rows)} rows: {moved or 'unchanged'}")
    model.fitted_file.write_text(json.dumps(fitted, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=timings.MOST_ROWS, help="by default, all")
    parser.add_argument("--reference", type=Path, default=timings.REFERENCE)
    arguments = parser.parse_args()
    if not (arguments.reference / "data/timings").is_dir():
        parser.error(f"{arguments.reference} has no data/timings; give --reference")
    if unknown := set(arguments.kinds) - timings.MOST_ROWS.keys():
        parser.error(f"no timings cover {min(unknown)}; choose from {', '.join(timings.MOST_ROWS)}")
    for kind in arguments.kinds:
        refit(kind, arguments.reference)


if __name__ == "__main__":
    main()
