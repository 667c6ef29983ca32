import csv

import pytest

import tilefwk
from support.models import CONFIGS, LLAMA_70B, read_config
from support.reference import shared
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import find_chip
from tilefwk.workload import load, write_workload

SHORT = {"context_lengths": (256,), "batch_sizes": (32,)}


def test_a_70b_llama_fits_eight_chips(tmp_path):
    report = tilefwk.estimate(read_config(tmp_path, LLAMA_70B, tensor_parallel=8, **SHORT))
    assert report.to_json()["memory"] == {
        "weights_bytes": pytest.approx(17.6e9, abs=0.05e9),
        "kv_bytes": 80 * 32 * 256 * 2 * 128 * 2,
        "capacity_bytes": 64 * 2**30,
        "fits": True,
    }
    assert not report.warnings


@pytest.mark.parametrize("name", ["model.yaml", "model.json"])
def test_the_warning_survives_an_import_and_follows_the_chip(tmp_path, name):
    workload = read_config(tmp_path, LLAMA_70B, tensor_parallel=2, **SHORT)
    write_workload(workload, tmp_path / name)
    report = tilefwk.estimate(load(tmp_path / name))
    assert report.memory == workload.memory and not report.memory.fits
    assert "does not fit" in report.warnings[0] and "--tp 4`" in report.warnings[0]
    assert "--tp 8`" in load(tmp_path / name, "910B4").memory.warnings[0]
    assert load(tmp_path / name, "950").memory.fits


def test_the_size_that_is_named_is_the_least_that_fits(tmp_path):
    def memory(tensor, expert=1):
        sizes = {"tensor_parallel": tensor, "expert_parallel": expert}
        return read_config(tmp_path, CONFIGS["deepseek_v32"], w8a8=True, **sizes).memory

    assert "`--tp 16`" in memory(1).warnings[0]
    assert memory(16).fits and not memory(8).fits and not memory(8, 8).fits
    huge = read_config(tmp_path, LLAMA_70B, batch_sizes=(512,), context_lengths=(65536,))
    assert "No parallel size is enough" in huge.memory.warnings[0]


@pytest.mark.parametrize(
    ("name", "kv_bytes"),
    [
        ("gpt_oss", 12 * (4096 + 128) * 2 * 8 * 64 * 2),  # half the layers keep only a window
        ("deepseek_v32", 61 * 4096 * (576 + 128) * 2),  # the indexer has keys of its own
        ("qwen3_next", 12 * 4096 * 2 * 2 * 256 * 2 + 36 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)),
    ],
)
def test_each_form_of_attention_has_its_own_cache(tmp_path, name, kv_bytes):
    assert read_config(tmp_path, CONFIGS[name]).memory.kv_bytes == 32 * kv_bytes


def test_capacities_are_the_published_ones():
    with shared("spec/socs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["family"] != "310P" and row["gm_bytes"]]
    for row in rows:
        if row["soc"] == "Ascend910B4-1":  # its platform file says 32 GiB, and its npu-smi 64
            row["gm_bytes"] = 64 * 2**30
        assert find_chip(row["soc"]).memory_bytes == pytest.approx(int(row["gm_bytes"]), rel=1e-5)


@pytest.mark.parametrize("memory", ["3", "{kv_bytes: 1}", "{weights_bytes: 17 GB}"])
def test_a_files_memory_is_checked(tmp_path, memory):
    (tmp_path / "w.yaml").write_text(f"soc: A3\nops: []\nmemory: {memory}\n")
    with pytest.raises(InputError, match="line 3, memory"):
        load(tmp_path / "w.yaml")
