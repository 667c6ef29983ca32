"""Small profiler files of our own making, in the profiler's dialects."""

import csv
import io

START_US = 1_790_000_000_000_000
TITLES = [
    *("Name", "Type", "Accelerator Core", "Start Time(us)", "Duration(us)", "Wait Time(us)"),
    *("Block Dim", "Input Shapes", "Input Data Types", "Input Formats", "Output Shapes"),
    *("Output Data Types", "Output Formats", "aicore_time(us)", "aic_total_cycles"),
    *("aic_mac_time(us)", "aic_mte2_time(us)", "aiv_time(us)", "aiv_total_cycles"),
    *("aiv_vec_time(us)", "aiv_mte2_time(us)"),
]


def row(op_type, inputs, outputs, start_us, duration_us, unit="AI_VECTOR_CORE", **cells):
    """A launch on 24 cube cores at 1800 MHz. `cells` overrides columns by their titles."""
    on_cube = unit != "AI_VECTOR_CORE"
    blocks = 24 if on_cube else 48
    counters = [duration_us, round(duration_us * 1800 * blocks), duration_us / 2, duration_us / 4]
    counters = [f"{value:.3f}" if isinstance(value, float) else value for value in counters]
    whole, fraction = f"{start_us:.3f}".split(".")
    values = [
        *(f"aclnn{op_type}", op_type, unit, f"{START_US + int(whole)}.{fraction}\t"),
        *(f"{duration_us:.3f}", "0.25", blocks, *_tensors(inputs), *_tensors(outputs)),
        *(counters + [0] * 4 if on_cube else [0] * 4 + counters),
    ]
    return dict(zip(TITLES, map(str, values), strict=True)) | cells


def _tensors(shapes):
    if shapes is None:
        return ["N/A"] * 3
    count = shapes.count(";") + 1
    return [f'"{shapes}"', ";".join(["DT_BF16"] * count), ";".join(["ND"] * count)]


def step():
    """Computes for 1,400.5 us, communicates for 100 us more, and idles for 100 us."""
    return [
        row("MatMulV2", "512,1024;1024,2048", "512,2048", 0.125, 1200.25, "AI_CORE"),
        row("Add", "4096,1024;4096,1024", "4096,1024", 1200.375, 30.25),
        row("hcom_allReduce_", None, None, 1210.625, 120.0, "COMMUNICATION"),
        row("Add", "4096,1024;4096,1024", "4096,1024", 1430.625, 49.75),
        row("Sigmoid", "8192,512", "8192,512", 1480.375, 100.125),
        row("Conv2D", "8,3,32,32;16,3,3,3", "8,16,30,30", 1580.5, 20.125, "AI_CORE"),
    ]


def csv_text(rows, delimiter=",", titles=None):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(titles or rows[0])
    writer.writerows(each.values() for each in rows)
    return text.getvalue()
