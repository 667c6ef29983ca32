"""The bank file against the vendor's records, and `export --format bank` as users run it."""

import json
import stat

import pytest

import tilefwk
from support.cli import run, write_ops
from support.reference import shared
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import find_chip
from tilefwk.cli.export import export as export_command
from tilefwk.kinds.bank_file import BankRecord, bank_path, merge_into_bank, read_bank
from tilefwk.kinds.registry import op_from_bank_record, template_for
from tilefwk.kinds.target import Target

SKINNY = {"kind": "matmul", "dtype": "fp16", "m": 3072, "n": 40, "k": 16384, "l2": "warm"}
PINNED = SKINNY | {"tiling": {"baseM": 160}}
FILE = "Ascend910B3/unified_bank/Ascend910B3_20_AiCore_MatMulV3_runtime_kb.json"


@pytest.fixture
def vectors():
    lines = shared("vectors/matmul_bank_vectors.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


@pytest.fixture
def export(tmp_path, capsys):
    def export(ops, soc="910B3"):
        export_command(write_ops(tmp_path, ops, soc), "bank", tmp_path / "bank")
        return capsys.readouterr().out, read_bank(tmp_path / "bank" / FILE)

    return export


def record_of(fields):
    op = tilefwk.make_op(**fields)
    template = template_for(op, Target(find_chip("910B3")))
    return template.bank_record(template.canary())


def test_a_record_has_the_key_and_the_id_of_the_vendors(vectors):
    for case in vectors:
        record = BankRecord.from_line(json.dumps(case["record"]).encode())
        assert record.key.hex() == case["key_hex"]
        assert json.loads(record.to_line()) == case["record"]


def test_a_vendors_record_gives_an_op_with_that_key_and_file(vectors, tmp_path):
    usable = 0
    for case in vectors:
        record = BankRecord(case["record"]["info_dict"], case["record"]["knowledge"])
        soc, cores = case["file"].partition("_AiCore")[0].rsplit("_", 1)
        if "310" in soc or cores == "16" or record.info["out_dtype"] != record.info["a_dtype"]:
            continue
        chip, op = find_chip(soc), op_from_bank_record(record)
        assert op.tiling == record.knowledge
        template = template_for(op, Target(chip))
        assert json.dumps(template.bank_record(template.canary()).info, sort_keys=True) == (
            json.dumps(record.info, sort_keys=True)
        )
        assert bank_path(tmp_path, chip) == tmp_path / soc / "unified_bank" / case["file"]
        usable += 1
    assert usable >= 16


def test_two_commands_lead_from_a_workload_to_a_bank(tmp_path):
    path, folder = write_ops(tmp_path, [SKINNY], "910B3"), tmp_path / "my bank"
    assert "bank" in run("tune", path, "--direct").stdout
    printed = run("export", path, "--format", "bank", "-o", "my bank", cwd=tmp_path).stdout
    assert printed.endswith(f"\nexport TUNE_BANK_PATH='{folder}'\n")
    assert "only simulated" in printed
    assert "assumed" in printed
    (record,) = read_bank(folder / FILE)
    assert (record.info["n"], record.info["n_align_flag"]) == (48, False)
    (kernel,) = tilefwk.replay(tilefwk.load(path)).kernels
    assert (record.knowledge, kernel.route) == (kernel.knowledge, "bank")


@pytest.mark.parametrize(
    ("fields", "soc", "reason"),
    [
        ({"operator": "MatMulV2"}, "910B3", "runs as MatMulV2"),
        ({}, "950", "950"),
        ({"k": 16390}, "910B3", "no multiple of 16"),
        ({"tiling": {"iterateOrder": 1}}, "910B3", "ties with the default"),
        ({"tiling": {"usedCoreNum": 2}}, "910B3", "slower than the default"),
        ({"tiling": {"split_k": 5}, "operator": "own"}, "910B3", "a kernel of your own"),
    ],
)
def test_a_product_without_a_record_has_its_reason(export, tmp_path, fields, soc, reason):
    printed, _ = export([PINNED | fields], soc)
    assert reason in printed
    assert "TUNE_BANK_PATH" not in printed
    assert not (tmp_path / "bank").exists()


def test_of_kernels_that_share_a_key_the_one_that_saves_most_is_written(export):
    often = SKINNY | {"name": "often", "dtype": "bf16", "n": 47, "count": 50}
    printed, (record,) = export([PINNED, often | {"tiling": {"baseM": 176}}, SKINNY | {"n": 33}])
    assert record.knowledge["baseM"] == 176
    assert printed.count("shares its key with often") == 2


def measured(fields, measure):
    workload = tilefwk.make_workload([tilefwk.make_op(**fields)], "910B3")
    return tilefwk.tune(workload, direct=True, measure=measure, measure_candidates=1)


def test_a_record_that_a_device_found_wrong_leaves_the_bank(export, tmp_path):
    tilefwk.tune(tilefwk.make_workload([tilefwk.make_op(**SKINNY)], "910B3"), direct=True)
    _, (record,) = export([SKINNY])
    measured(SKINNY, lambda run: {"time_us": 500, "correct": run["is_default"]})
    printed, records = export([SKINNY])
    assert (records, "earlier record for it is removed" in printed) == ([], True)
    assert not (tmp_path / "bank" / FILE).exists()
    pinned = SKINNY | {"tiling": dict(record.knowledge)}
    assert "wrong result" in export([pinned])[0]
    assert export([pinned, pinned | {"dtype": "bf16"}])[1] == []


def test_a_simulated_gain_does_not_overrule_a_measured_tie_of_its_key(export):
    measured(SKINNY | {"dtype": "bf16"}, lambda run: 500)
    printed, records = export([PINNED, SKINNY | {"dtype": "bf16"}])
    assert (records, "which was measured" in printed) == ([], True)


def test_other_records_are_kept_as_they_are_and_the_file_is_left_writable(export, tmp_path):
    path = tmp_path / "bank" / FILE
    path.parent.mkdir(parents=True)
    other = json.dumps(json.loads(record_of(SKINNY | {"m": 512}).to_line()) | {"id": 7}).encode()
    stale = record_of(SKINNY).to_line()
    path.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([other, b"", stale, stale]))
    path.chmod(0o440)
    for _ in range(2):
        _, (_, ours) = export([PINNED])
        assert path.read_bytes() == other + b"\n" + ours.to_line() + b"\n"
    assert ours.knowledge["baseM"] == 160
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:-20],
        lambda line: b"[]",
        lambda line: b"\xff" + line,
        lambda line: b"[" * 100_000,
        lambda line: line.replace(b'"m":3072', b'"m":"x"'),
        lambda line: line.replace(b'"bias_flag":false,', b""),
        lambda line: line.replace(b'"baseK":', b'"baseK":0.'),
        lambda line: line.replace(b'"baseK":', b'"depthK":'),
        lambda line: line.replace(b',"version":0', b""),
    ],
)
def test_a_damaged_file_is_refused_with_its_line_and_left_as_it_is(tmp_path, damage):
    record, path = record_of(SKINNY), tmp_path / "bank.json"
    path.write_bytes(content := record.to_line() + b"\n\n" + damage(record.to_line()) + b"\n")
    with pytest.raises(InputError, match=r"bank\.json, line 3: "):
        merge_into_bank(path, [record])
    assert path.read_bytes() == content


def test_a_file_in_the_place_of_the_folder_is_refused(export, tmp_path):
    (tmp_path / "bank").write_text("mine")
    with pytest.raises(InputError, match="check the folder"):
        export([PINNED])


def test_many_products_with_one_reason_take_one_line(export):
    own = SKINNY | {"operator": "own", "tiling": {"keep": "default"}}
    printed, records = export([own | {"m": m} for m in range(1, 9)])
    assert (records, printed.count("no record. "), "and 7 more: " in printed) == ([], 1, True)
