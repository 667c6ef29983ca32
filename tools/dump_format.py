"""Write the fixture of the current stored format: tests/fixtures/format-VERSION/.

Run it once for each new format. The fixture of a released format is never made again, since
tests/storage/test_old_formats.py shows with it that later versions still open that format.

Usage: python tools/dump_format.py
"""

import json
import os
import runpy
import tempfile
from pathlib import Path
from typing import Any

import pytest
from sqlalchemy import NullPool, create_engine, create_mock_engine, insert

import tilefwk
from tilefwk.kinds.registry import kind_named
from tilefwk.kinds.target import Target
from tilefwk.sim.calibrations import save_calibration
from tilefwk.sim.constants import Calibration
from tilefwk.storage.database import Database
from tilefwk.storage.inventory import Selection
from tilefwk.storage.tables import SCHEMA_VERSION, VERSION_TABLE, metadata, verdicts
from tilefwk.upkeep.bundles import export_bundle
from tilefwk.workload import Workload

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / f"format-{SCHEMA_VERSION}"
MATMUL = {"kind": "matmul", "dtype": "bf16", "m": 200, "n": 384, "k": 640}
ATTENTION = {"kind": "attention", "q_heads": 8, "kv_heads": 2, "head_dim": 128, "sparse_mode": 3}
ATTENTION |= {"q_lens": [300, 1, 1], "kv_lens": [300, 2900, 700]}
MODELLED: list[dict[str, Any]] = [
    MATMUL,
    {"kind": "vector", "op": "ReduceSum", "dtype": "fp32", "inputs": [[3, 90000]], "axis": 1},
    ATTENTION,
    {"kind": "sparse_indexer_grad", "q_heads": 8, "topk": 512, "q_lens": 600, "kv_lens": 600},
    {
        "kind": "graph",
        "inputs": {"x": {"shape": [64, 64], "dtype": "fp16"}},
        "nodes": [
            {"name": "y", "op": "MatMul", "inputs": ["x", "x"]},
            {"name": "out", "op": "Sigmoid", "inputs": ["y"]},
        ],
        "outputs": ["out"],
    },
]
CUSTOM = {"kind": "custom", "op": "mine", "shape": {"rows": 64}, "parameters": {"tile": [8, 16]}}


def workload(path: Path, ops: list[dict[str, Any]]) -> Workload:
    lines = ",\n".join(json.dumps(op) for op in ops)
    path.write_text(f'{{"soc": "910B2", "ops": [\n{lines}\n]}}\n')
    return tilefwk.load(path)


def made_up_device(request: dict[str, Any]) -> float:
    return 10.0 + sum(value for value in request["tiling"].values() if isinstance(value, int)) % 7


def fill_store() -> None:
    """Store simulated, calibrated and measured entries, a recording, and the history of use."""
    simulated = workload(Path("simulated.json"), MODELLED)
    measured = workload(Path("measured.json"), [*MODELLED[:-1], CUSTOM])
    shipped = kind_named("attention").constants(Target(simulated.chip))
    slower = {name: round(value * 1.01, 6) for name, value in shipped.items()}
    saved = save_calibration(Calibration("lab", simulated.chip.npu_arch, {"attention": slower}))
    Path("calibration.json").write_text(saved.read_text())
    budget: dict[str, Any] = {"direct": True, "trials": 1, "evaluations": 12}
    tilefwk.tune(simulated, **budget)
    tilefwk.tune(workload(Path("calibrated.json"), [ATTENTION]), calibration="lab", **budget)
    tilefwk.tune(measured, measure=made_up_device, measure_candidates=2, toolchain="old", **budget)
    with tilefwk.open_cache() as cache:
        cache.lookup(tilefwk.make_op(**MATMUL | {"m": 8}), simulated.soc)
        cache.count("example", 1)
    with pytest.MonkeyPatch.context() as patch:
        engine = runpy.run_path(str(FOLDER.parents[1] / "support" / "vllm_engine.py"))
        engine["record"](patch, 700, clients=4)
    with Database() as database, database.writing() as connection:
        verdict = {"hash": "0" * 16, "compiler": "example", "verdict": {"verdict": "fits"}}
        connection.execute(insert(verdicts), verdict | {"created_at": 0.0})  # needs no compiler


def dump_rows(url: str) -> str:
    """One JSON line a row, with the values as the driver gives them and bytes in hex."""
    lines = []
    with create_engine(url, poolclass=NullPool).connect() as connection:
        for table in [VERSION_TABLE, *metadata.tables]:
            for row in connection.exec_driver_sql(f"SELECT * FROM {table}").mappings():
                fields = dict(row) | ({"host": "example"} if "host" in row else {})
                lines.append(json.dumps([table, fields], default=lambda data: {"hex": data.hex()}))
    return "\n".join(lines) + "\n"


def dump_schema(dialect: str) -> str:
    statements = [f"CREATE TABLE {VERSION_TABLE} (version_num VARCHAR(32) NOT NULL PRIMARY KEY)"]

    def note(statement: Any, *_: Any, **__: Any) -> None:
        statements.append(" ".join(str(statement.compile(dialect=engine.dialect)).split()))

    engine = create_mock_engine(f"{dialect}://", note)
    metadata.create_all(engine, checkfirst=False)
    return "".join(f"{each};\n" for each in sorted(statements, key=lambda s: ("INDEX" in s, s)))


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    os.chdir(FOLDER)  # so that the runs record no path but this folder
    with tempfile.TemporaryDirectory() as home:
        url = f"sqlite:///{home}/tilefwk.db"
        os.environ.update(TILEFWK_HOME=home, TILEFWK_DB=url)
        fill_store()
        Path("rows.jsonl").write_text(dump_rows(url).replace(f"{FOLDER}/", ""))
        with Database() as database:
            export_bundle(database, Selection(), bundle := Path(home, "bundle"))
        Path("bundle.hex").write_text(bundle.read_bytes().hex("\n", -2000) + "\n")
    for dialect in ("sqlite", "postgresql"):
        Path(f"schema-{dialect}.sql").write_text(dump_schema(dialect))


if __name__ == "__main__":
    main()
