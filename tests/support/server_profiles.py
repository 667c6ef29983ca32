"""Profiles as a server writes them: no step ids, and a folder for each rank."""

from support.profiles import csv_text, row

CUBE, VECTOR, COLLECTIVE = "AI_CORE", "AI_VECTOR_CORE", "COMMUNICATION"


def forward(tokens=8, requests=8, layers=8, matmul_us=100.0, all_reduce_us=None):
    """Return one pass of a model as (type, inputs, outputs, duration, unit), up to its sampler."""
    layer = [("MatMulV2", f"{tokens},1024;2048,1024", f"{tokens},2048", matmul_us, CUBE)]
    if all_reduce_us:
        layer.append(("hcom_allReduce_", None, None, all_reduce_us, COLLECTIVE))
    head = ("MatMulV2", f"{requests},1024;8192,1024", f"{requests},8192", 50.0, CUBE)
    sampler = ("ArgMaxV2", f"{requests},8192", f"{requests}", 10.0, VECTOR)
    return [*layer * layers, head, sampler]


def rows_of(launches, gap_us=0.0, start_us=0.125, **cells):
    rows = []
    for op_type, inputs, outputs, duration_us, unit in launches:
        rows.append(row(op_type, inputs, outputs, start_us, duration_us, unit, **cells))
        start_us += duration_us + gap_us
    return rows


def saved(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(csv_text(rows))
    return path


def saved_ranks(folder, *ranks, suffix=""):
    for rank, rows in enumerate(ranks):
        name = f"dp0_pp0_tp{rank}_rank{rank}_{suffix}ascend_pt"
        saved(folder / name / "ASCEND_PROFILER_OUTPUT" / "kernel_details.csv", rows)
    return folder
