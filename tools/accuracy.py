"""Measure the cost model's accuracy, and write the tables and the plot of docs/accuracy.md."""

import argparse
import logging
import re
import runpy
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, mean
from typing import NamedTuple

import numpy as np
import timings
import whole_steps
from matplotlib.figure import Figure
from timings.matmul import RANKED

import tilefwk
from tilefwk.kinds.registry import kind_named
from tilefwk.serving.plans.gains import TIE_RATIO
from tilefwk.serving.plans.results import KernelResult
from tilefwk.tuning.calibrate.fitting import Observation, held_out_times_us

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/accuracy.md"
TUNED_CHIPS = ("910B2", "910B4", "950PR")
LARGE_GAIN = 1.5
FEWEST_HELD_OUT = 10  # a fit to fewer rows hardly leaves starting values that were read off them
KV_LENS = {"p11": [4096]}  # of the profiles of inference, which do not record them


class Prediction(NamedTuple):
    row: Observation
    shipped_us: float
    held_out_us: float


Groups = dict[str, list[Prediction]]


def predictions(reference: Path) -> Groups:
    groups = defaultdict(list)
    for kind in timings.MOST_ROWS:
        for npu_arch, rows in timings.by_architecture(kind, reference):
            print(f"cross-validating {kind} on NpuArch {npu_arch}", flush=True)
            shipped = kind_named(kind).model.shipped[npu_arch]
            # An op without a tiling has so few configurations that each is left out alone.
            folds = {"folds": len(rows)} if kind == "fixed" else {}
            held_out_us = held_out_times_us(rows, timings.fit, **folds)
            for row, time_us in zip(rows, held_out_us, strict=True):
                groups[row.group].append(Prediction(row, row.simulated_us(shipped), time_us))
    return groups


def errors(times_us: Sequence[float], measured_us: Sequence[float]) -> np.ndarray:
    return 100 * np.abs(np.divide(times_us, measured_us) - 1)


def error_cell(group: Sequence[Prediction], field: str) -> str:
    found = errors([getattr(each, field) for each in group], [p.row.measured_us for p in group])
    return "{:.1f}% ({:.0f}%)".format(*np.percentile(found, [50, 90]))


def scorer_table(groups: Groups, reference: Path) -> Iterator[list[object]]:
    scorer = runpy.run_path(str(reference / "tools/score_model.py"))
    yield ["Group", "Rows", "Plain roofline", "Shipped", "Cross-validated", "Target"]
    for group in scorer["GROUPS"]:
        rows = list(filter(group.takes, timings.table(reference, f"timings_{group.table}")))
        plain = np.median(scorer["percent_errors"](list(map(scorer["roofline"], rows)), rows))
        ours = groups[group.name]
        assert len(ours) == len(rows), f"the scorer has other rows in {group.name}"
        cells = [error_cell(ours, "shipped_us"), error_cell(ours, "held_out_us")]
        yield [group.name, len(rows), f"{plain:.0f}%", *cells, f"{group.target_percent}%"]
    sweeps = defaultdict(list)
    for each in groups["tiling rank"]:
        sweeps[each.row.sweep].append(each)
    chance, *ours = (
        f"{geometric_mean(regret(sweep, field) for sweep in sweeps.values()):.3f}"
        for field in (None, "shipped_us", "held_out_us")
    )
    target = 1 + scorer["SWEEP_REGRET_TARGET"]
    yield ["tiling picked / best", f"{len(sweeps)} sweeps", f"{chance} (random)", *ours, target]


def fixed_table(groups: Groups, reference: Path) -> Iterator[list[object]]:
    targets = runpy.run_path(str(reference / "tools/score_layers.py"))["TARGETS"]
    yield ["Op", "Rows", "Configurations", "Shipped", "Held out", "Target"]
    for name, group in groups.items():
        if group[0].row.template.op.kind == "fixed":
            units = len({each.row.unit for each in group})
            held_out = error_cell(group, "held_out_us") if len(group) >= FEWEST_HELD_OUT else ""
            target = f"{targets[name]:.0%}" if name in targets else ""
            yield [name, len(group), units, error_cell(group, "shipped_us"), held_out, target]


def regret(sweep: Sequence[Prediction], field: str | None) -> float:
    """The measured time of the tiling that `field` ranks first, or of any, over the best one's."""
    picks = [min(sweep, key=lambda each: getattr(each, field))] if field else sweep
    return mean(p.row.measured_us for p in picks) / min(p.row.measured_us for p in sweep)


def record_table(groups: Groups) -> Iterator[list[object]]:
    """As `score_matmul.py` judges: the pick is the default unless the model claims a win."""
    shapes = defaultdict(list)
    for each in groups[RANKED]:
        shapes[each.row.sweep].append(each)
    columns = []
    for field in ("shipped_us", "held_out_us"):
        regrets, untuned, claims, ratios = [], [], [], []
        for stock, *records in shapes.values():
            offers = [
                (
                    getattr(each, field) / getattr(stock, field),
                    each.row.measured_us / stock.row.measured_us,
                )
                for each in records
            ]
            wins = [offer for offer in offers if offer[0] * TIE_RATIO < 1]
            _, picked = min(wins, key=lambda offer: (offer[0], -offer[1]), default=(1, 1))
            best = min(1, *(measured for _, measured in offers))
            regrets.append(picked / best)
            untuned.append(1 / best)
            claims += [picked] * bool(wins)
            ratios += offers
        near = [offer for offer in ratios if offer[1] < LARGE_GAIN]
        columns.append(
            [
                f"{geometric_mean(regrets):.3f}",
                f"{sum(each > TIE_RATIO for each in claims)} of {len(claims)}",
                "{:.1f}% ({:.0f}%)".format(
                    *np.percentile(errors(*zip(*near, strict=True)), [50, 90])
                ),
                error_cell(groups["matmul 910B3"], field),
            ]
        )
    figures = (
        f"Pick / best, on {len(shapes)} shapes; {geometric_mean(untuned):.3f} untuned",
        "Claimed wins that are losses on the chip",
        f"Error of a time over the default's, on the {len(near)} records under {LARGE_GAIN}x",
        f"Error of the default's time, on {len(groups['matmul 910B3'])} shapes",
    )
    yield ["Figure", "Shipped", "Cross-validated", "Target"]
    yield from map(list, zip(figures, *columns, ("1.02", "none", "", ""), strict=True))


def profile_table(groups: Groups, reference: Path) -> Iterator[list[object]]:
    yield ["Profile", "Kind", "Kernels", "Shipped", "Cross-validated", "Total time / measured"]
    for name, soc in timings.PROFILE_CHIPS.items():
        workload = tilefwk.load(timings.profile(reference, name), soc, kv_lens=KV_LENS.get(name))
        kernels = tilefwk.estimate(workload).kernels
        for kind in (*timings.MOST_ROWS, "all"):
            own = [(k.time_us, k.measured_us, k.count) for k in kernels if kind in (k.kind, "all")]
            if own and (kind != "all" or name in KV_LENS):
                times_us, measured_us, counts = np.array(own).T
                median, p90 = np.percentile(errors(times_us, measured_us), [50, 90])
                fitted = groups.get(f"{kind} {name}")
                held_out = error_cell(fitted, "held_out_us") if fitted else ""
                total = (times_us @ counts) / (measured_us @ counts)
                shipped = f"{median:.1f}% ({p90:.0f}%)"
                yield [name, kind, len(own), shipped, held_out, f"{total:.2f}"]


def tuned_kernels(paths: Sequence[Path], soc: str) -> Iterator[KernelResult]:
    """Each file is tuned with the default settings, from an empty store."""
    for path in paths:
        print(f"tuning {path.name} on {soc}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            url = f"sqlite:///{folder}/store.db"
            for kernel in tilefwk.tune(tilefwk.load(path, soc), direct=True, url=url).kernels:
                yield from kernel.children or [kernel]


def gain_table(reference: Path) -> Iterator[list[object]]:
    inputs = {
        "p01": [timings.profile(reference, "p01")],
        "examples": sorted([*ROOT.glob("examples/*.yaml"), *ROOT.glob("examples/*.json")]),
    }
    yield ["Input", "Kind", "Kernels", *TUNED_CHIPS]
    for name, paths in inputs.items():
        by_kind = defaultdict(lambda: defaultdict(list))
        for soc in TUNED_CHIPS:
            for kernel in tuned_kernels(paths, soc):
                by_kind[kernel.kind][soc].append(kernel)
                if (gain := kernel.default_us / kernel.time_us) > LARGE_GAIN:
                    print(f"  explain on the page: {gain:.2f}x on {kernel.name}")
        for kind, by_chip in sorted(by_kind.items()):
            yield [name, kind, len(by_chip[TUNED_CHIPS[0]]), *map(gain_cell, by_chip.values())]


def gain_cell(kernels: Sequence[KernelResult]) -> str:
    gains = [each.default_us / each.time_us for each in kernels]
    time_us = sum(each.count * each.time_us for each in kernels)
    bound_us = sum(each.count * each.bound_us for each in kernels)
    return f"{geometric_mean(gains):.2f} ({max(gains):.2f}); {time_us / bound_us:.1f}"


def plot(groups: Groups, path: Path) -> None:
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    panels = dict(zip(("vector", "matmul", "attention"), figure.subplots(1, 3), strict=True))
    for name, group in groups.items():
        if not group[0].row.sweep and re.match(r"(prefill|decode|attention|vector|matmul) ", name):
            points = [each.row.measured_us for each in group], [each.held_out_us for each in group]
            size = 7 if len(group) > 20 else 28
            panel = panels[group[0].row.template.op.kind]
            panel.scatter(*points, s=size, alpha=0.7, linewidths=0, label=name)
    for kind, panel in panels.items():
        ends = np.array([0.7 * panel.dataLim.min.min(), 1.4 * panel.dataLim.max.max()])
        panel.fill_between(
            ends, ends / 1.2, ends * 1.2, color="0.88", zorder=0, label="within 1.2x"
        )
        panel.set(xscale="log", yscale="log", xlim=ends, ylim=ends, title=kind)
        panel.set(xlabel="measured, µs")
        panel.legend(frameon=False, fontsize=8, markerscale=1.5, loc="upper left")
    figure.axes[0].set_ylabel("predicted when left out of the fit, µs")
    figure.savefig(path, dpi=85)


def write_table(name: str, rows: Iterator[list[object]]) -> None:
    """Replace the table that follows the page's `<!-- name -->` line."""
    header, *body = (f"| {' | '.join(map(str, row))} |\n" for row in rows)
    text = "".join([header, "|---" * (header.count("|") - 1) + "|\n", *body])
    page, found = re.subn(rf"(?<=<!-- {name} -->\n\n)(\|.*\n)+", text, PAGE.read_text())
    assert found == 1, f"{PAGE} has no table marked {name}"
    PAGE.write_text(page)
    print(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, default=timings.REFERENCE)
    parser.add_argument("--only", choices=("errors", "gains", "steps", "runs"))
    arguments = parser.parse_args()
    reference = arguments.reference
    if not (reference / "data/timings").is_dir():
        parser.error(f"{reference} has no data/timings; give --reference")
    logging.disable(logging.WARNING)  # p01 is tuned for chips that it was not recorded on
    if arguments.only in (None, "errors"):
        groups = predictions(reference)
        write_table("groups", scorer_table(groups, reference))
        write_table("fixed", fixed_table(groups, reference))
        write_table("records", record_table(groups))
        write_table("profiles", profile_table(groups, reference))
        plot(groups, PAGE.with_suffix(".png"))
    for name, table in (
        ("gains", gain_table),
        ("steps", whole_steps.score_table),
        ("runs", whole_steps.gain_table),
    ):
        if arguments.only in (None, name):
            write_table(name, table(reference))


if __name__ == "__main__":
    main()
