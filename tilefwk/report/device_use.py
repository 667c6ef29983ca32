"""What the summary says of the device, and of kernels that have no time."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tilefwk.kinds.registry import kind_named
from tilefwk.report.text import counted, tiling_text
from tilefwk.serving.plans.results import DeviceUse, Report


def device_lines(device: DeviceUse, most: int | None) -> Iterator[str]:
    """`most` limits each list; `--json` has them whole."""
    yield ""
    yield f"Device: {counted(device.runs, 'new run')}, within a budget of {device.budget:,}."
    if len(device.runs_by_device) > 1:
        yield "  " + ", ".join(f"device {d}: {runs:,}" for d, runs in device.runs_by_device.items())
    if tag := device.toolchain:
        yield (
            f"  The times are kept under the toolchain tag {tag}. replay, explain, export, "
            "calibrate and lookups meet them with that tag in --toolchain or TILEFWK_TOOLCHAIN."
        )
    labels = defaultdict(list)
    for label, reason in device.unmeasured.items():
        labels[reason].append(label)
    for reason, names in list(labels.items())[:most]:
        yield f"  Not measured: {names[0]}{_and_more(len(names))}: {reason}"
    if most and len(labels) > most:
        yield f"  ... and {counted(len(labels) - most, 'more reason')} (--top 0 shows all)"
    if device.failures:
        yield f"  {counted(len(device.failures), 'tiling')} failed (see --retry-failed):"
    counts = Counter((each.kernel, each.reason) for each in device.failures)
    examples = {(each.kernel, each.reason): each.tiling for each in reversed(device.failures)}
    for (kernel, reason), count in counts.most_common(most):
        yield f"    {kernel}, {tiling_text(examples[kernel, reason])}{_and_more(count)}: {reason}"


def custom_lines(report: Report, most: int | None) -> Iterator[str]:
    """The tiling is all that the user of a custom kernel needs, so it is shown at once."""
    own = (each for each in report.kernels if not kind_named(each.kind).record.has_model)
    served = [(k.name, str(k.source), k.tiling) for k in own]
    served += [(k.name, f"{k.source}, untimed", k.tiling) for k in report.untimed]
    if served:
        yield ""
    for name, source, tiling in served[:most]:
        yield f"{name} ({source}): {tiling_text(tiling)}"
    if rest := len(served) - len(served[:most]):
        yield f"... and {rest} more (--top 0 shows all)"


def _and_more(count: int) -> str:
    return f" and {count - 1} more" if count > 1 else ""
