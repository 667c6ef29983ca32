"""The rows of `support.profiles` as the profiler's SQLite file."""

import sqlite3
from contextlib import closing

TEXTS = {"name": "Name", "opType": "Type", "taskType": "Accelerator Core"} | {
    side.lower() + part.replace(" ", ""): f"{side} {part}"
    for side in ("Input", "Output")
    for part in ("Shapes", "Data Types", "Formats")
}
COUNTERS = {"aicore_time(us)": "aic_total_time", "aiv_time(us)": "aiv_total_time"}


def write_database(path, rows, version="1.0", *more_statements):
    """Version 1.2 renames the block count, and gives its old name to another figure."""
    strings, tables = {}, {}

    def text(value):
        return strings.setdefault(value, len(strings))

    def add(table, **columns):
        tables.setdefault(table, []).append(columns)

    for task, row in enumerate(rows):
        start_ns = int(row["Start Time(us)"].strip().replace(".", ""))
        times = {"startNs": start_ns, "endNs": start_ns + round(1000 * float(row["Duration(us)"]))}
        device = int(row.get("Device_id", 0))
        add("TASK", depth=0, **times, deviceId=device, globalTaskId=task, connectionId=task)
        if row["Accelerator Core"] == "COMMUNICATION" and row["Name"] != "AivKernel":
            names = {"opName": text(row["Name"]), "opType": text(row["Type"])}
            add("COMMUNICATION_OP", **times, **names, connectionId=task)
            continue
        blocks = {"blockDim": int(row["Block Dim"])}
        if version == "1.2":
            blocks = {"blockDim": text("N/A"), "blockNum": blocks["blockDim"]}
        texts = {column: text(row[title]) for column, title in TEXTS.items()}
        add("COMPUTE_TASK_INFO", **blocks, globalTaskId=task, **texts)
        for title in (title for title in row if title.startswith("ai")):
            name = COUNTERS.get(title, title.removesuffix("(us)"))
            value = float(row[title]) * (1000 if title.endswith("(us)") else 1)
            add("TASK_PMU_INFO", globalTaskId=task, name=text(name), value=value)
    tables["STRING_IDS"] = [{"id": at, "value": value} for value, at in strings.items()]
    with closing(sqlite3.connect(path)) as connection:
        for table, records in tables.items():
            connection.execute(f"CREATE TABLE {table} ({', '.join(records[0])})")
            marks = ", ".join(f":{column}" for column in records[0])
            connection.executemany(f"INSERT INTO {table} VALUES ({marks})", records)
        connection.executescript(";".join(more_statements))
        connection.commit()
    return path
