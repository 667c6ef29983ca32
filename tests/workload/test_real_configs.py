"""The published configs of the reference folder, and the config cases of its `cases/serving`."""

import csv
import json
from collections import Counter

import pytest

import tilefwk
from support.cli import run, run_json
from support.models import by_name, read_config
from support.reference import shared
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import find_chip
from tilefwk.workload.model.served import served_model
from tilefwk.workload.model.serving_shape import Batch, Deployment

QWEN, GLM, V4 = "Qwen--Qwen3.5-397B-A17B", "zai-org--GLM-5.2", "deepseek-ai--DeepSeek-V4-Flash"
DENSE = "Qwen--Qwen3-32B"


def path_of(name):
    return shared(f"data/models/configs/{name}.json")


def served(name, soc="A3", **deployment):
    return served_model(path_of(name), find_chip(soc), Deployment(**deployment))


def published():
    """Yield each row of expected.csv, with its config at 16 bits and that of its language model."""
    with shared("data/models/configs/expected.csv").open() as file:
        for row in csv.DictReader(file):
            config = json.loads(path_of(row["file"].removesuffix(".json")).read_text())
            for part in (config, text := config.get("text_config", config)):
                part.pop("quantization_config", None)
            yield row, config, text


def parameters(folder, config, **deployment):
    (folder / "config.json").write_text(json.dumps(config))
    model = served_model(folder / "config.json", find_chip("A3"), Deployment(**deployment))
    return model.weights_bytes / 2


def fixed_counts(step):
    counts = Counter()
    for op in step.ops:
        if op.kind == "fixed":
            counts[op.op] += op.count
    return counts


def test_every_config_has_its_published_weights(tmp_path):
    rows = [each for each in published() if each[0]["decoder_parameters"]]
    assert len(rows) == 25
    for row, config, _ in rows:
        decoder = parameters(tmp_path, config)
        assert decoder == pytest.approx(int(row["decoder_parameters"]), rel=5e-4), row["file"]
        if row["mtp_parameters"]:
            draft = parameters(tmp_path, config, draft_tokens=3) - decoder
            assert draft == pytest.approx(int(row["mtp_parameters"]), rel=2e-3), row["file"]


def test_every_config_runs_with_no_layer_skipped():
    for row, *_ in published():
        model = served(row["file"].removesuffix(".json"), draft_tokens=1)
        step = model.step("mixed", Batch((2, 2, 300), (900, 5000, 300)))
        assert not step.skipped and model.request_bytes(4096) > 0, row["file"]


def test_a_new_family_is_read_by_its_fields_with_a_warning(tmp_path, caplog):
    for row, config, text in published():
        if row["decoder_parameters"]:
            text["model_type"] = "next_year"
            weights = parameters(tmp_path, config)
            assert weights == pytest.approx(int(row["decoder_parameters"]), rel=0.01), row["file"]
    config = json.loads(path_of(DENSE).read_text()) | {"model_type": "next_year"}
    assert read_config(tmp_path, config).ops
    assert "does not know the family 'next_year'" in caplog.text
    for key, value in (("layer_loops", 2), ("hidden_act", "gelu")):
        with pytest.raises(InputError, match=f"{key}: tilefwk knows neither"):
            read_config(tmp_path, config | {key: value})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (V4, {"compress_ratios": [16] * 44}),
        (QWEN, {"mamba_d_state": 16}),
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", {"hybrid_override_pattern": "MX" * 26}),
    ],
)
def test_a_key_that_changes_the_layers_is_refused_by_name(tmp_path, name, change):
    config = json.loads(path_of(name).read_text())
    config.get("text_config", config).update(change)
    with pytest.raises(InputError, match=next(iter(change))):
        read_config(tmp_path, config)


@pytest.mark.parametrize(
    ("name", "token_bytes", "more_bytes"),
    [
        (QWEN, 15 * 2 * 1024, 45 * (64 * 65_536 + 3 * 12_288 * 2)),
        (GLM, 78 * 1152 + 21 * 256, 0),
        (V4, 21 * (1024 + 130) / 4 + 20 * 1024 / 128, 43 * 131_072),
        ("nvidia--MiniMax-M3-NVFP4", 60 * 4 * 512 + 57 * 256, 0),
        ("moonshotai--Kimi-K3", 24 * 1152, 69 * (96 * 65_536 + 3 * 36_864 * 2)),
        ("XiaomiMiMo--MiMo-V2-Flash", 9 * 4 * 640, 39 * 8 * 640 * 128),
        (
            "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
            8 * 2 * 512,
            40 * (4 * 8192 * 128 + 3 * 10_240 * 2),
        ),
    ],
)
def test_a_request_holds_its_pages_and_its_state(name, token_bytes, more_bytes):
    model = served(name)
    assert model.kv_bytes_per_token == token_bytes
    assert model.request_bytes(4096) == 4096 * token_bytes + more_bytes


def test_each_draft_position_has_a_state_and_the_draft_layer_a_cache():
    model = served(QWEN, tensor_parallel=8, draft_tokens=3)
    assert model.request_bytes(128) == 16 * 128 * 1024 + 45 * (4 * 8 * 65_536 + 6 * 1536 * 2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (QWEN, {"RecurrentGatedDeltaRule": 45, "CausalConv1d": 45}),
        (GLM, {"LightningIndexer": 21, "SparseFlashAttention": 78}),
        (
            V4,
            {"SparseAttnSharedkv": 43, "VllmAscendQuantLightningIndexerV2": 21, "Compressor": 62}
            | {"HcPre": 86, "HcPost": 86},
        ),
    ],
)
def test_a_decode_step_has_every_layer(name, expected):
    assert fixed_counts(served(name).step("decode", Batch((1,), (4096,)))) == expected
    report = tilefwk.estimate(tilefwk.load(path_of(name), "A3"))
    assert {each.op for each in report.skipped} <= {"vision model"}


def test_a_mixed_step_runs_a_kernel_for_its_decodes_and_one_for_its_prefills():
    batch = Batch((1, 1, 500), (900, 70, 2500))
    ops = {op.op: op for op in served(QWEN).step("s", batch).ops if op.kind == "fixed"}
    assert (ops["RecurrentGatedDeltaRule"].tokens, ops["ChunkGatedDeltaRuleFwd"].tokens) == (2, 500)
    ops = served("deepseek-ai--DeepSeek-R1").step("s", batch).ops
    found = {(op.head_dim, op.kv_lens) for op in ops if op.kind == "attention"}
    assert found == {(576, (900, 70)), (192, 2500)}


def test_a_padded_step_with_drafts():
    model = served(DENSE, tensor_parallel=4, draft_tokens=3)
    step = model.step("s", Batch((4, 4, 4), (90, 800, 50), padded_tokens=16), prefix="")
    found = [(op.name, op.m, op.count) for op in step.ops if op.name.endswith(("qkv_proj", "head"))]
    assert found == [
        ("qkv_proj", 16, 64),
        ("lm_head", 12, 1),
        ("draft qkv_proj", 16, 1),
        ("draft lm_head", 3, 3),
        ("draft qkv_proj", 4, 2),
    ]
    attention = next(op for op in step.ops if op.kind == "attention")
    assert (attention.q_lens, attention.kv_lens) == (4, (90, 800, 50, 0))
    assert fixed_counts(step) == {"AllReduce": 2 * (64 + 3)}
    assert "no MTP layer" in model.warnings[0]
    on_host = served(DENSE, draft_tokens=3, draft_layer=False).step("s", Batch((4,), (90,)))
    assert not any("draft" in op.name for op in on_host.ops)


DISPATCH = {"MoeDistributeDispatchV2": 94, "MoeDistributeCombineV2": 94}
SLICED = {"AllReduce": 94, "AllGather": 94}


@pytest.mark.parametrize(
    ("soc", "more", "tokens", "expected", "skipped"),
    [
        ("A3", {}, 32, SLICED | DISPATCH, 0),
        ("A3", {}, 2048, SLICED | {"AllToAll": 188}, 0),
        ("A3", {"fused_moe": True}, 32, SLICED | {"DispatchFFNCombine": 94}, 0),
        ("A3", {"fused_moe": True}, 2048, SLICED | {"AllToAll": 188}, 0),
        ("A3", {"expert_parallel": 1}, 32, SLICED | {"AllReduce": 188, "ReduceScatter": 94}, 0),
        ("910B3", {}, 32, SLICED, 2),
        ("910B3", {}, 2048, {"AllReduce": 188}, 2),
        ("950", {}, 32, {}, 4),
    ],
)
def test_experts_exchange_tokens_as_the_server_does(soc, more, tokens, expected, skipped):
    sizes = {"tensor_parallel": 4, "data_parallel": 4, "expert_parallel": 16} | more
    step = served("Qwen--Qwen3-235B-A22B", soc, **sizes).step("s", Batch((tokens,), (tokens,)))
    assert (fixed_counts(step), len(step.skipped)) == (expected, skipped)
    assert all("no timing" in each.reason for each in step.skipped)


def imported(folder, name, *options):
    done = run("import", shared(f"cases/serving/{name}.json"), *options, "-o", folder / "w.yaml")
    return done, run_json("estimate", folder / "w.yaml")


def test_the_states_dtype_changes_no_layer():
    workload = tilefwk.load(shared("cases/serving/hybrid_config.json"), "910B3")
    assert by_name(workload)["linear attention"].count == 3


def test_41_gb_fit_a_910b4_1(tmp_path):
    done, report = imported(tmp_path, "config_of_41_gb", "--soc", "910B4-1", "--batch-sizes", "1")
    assert report["memory"]["fits"] and report["memory"]["capacity_bytes"] == 64 * 2**30
    assert "not fit" not in done.stderr
    assert "rate is not known" in done.stderr
    assert any("rate is not known" in each for each in report["warnings"])


def test_a_longer_context_slows_sparse_attention(tmp_path):
    options = ("--soc", "A3", "--batch-sizes", "1", "--context-lengths", "2048,131072")
    _, report = imported(tmp_path, "sparse_config", *options)
    times_us = {step["name"]: step["default_us"] for step in report["steps"]}
    assert times_us["decode b1 kv131072"] > 1.05 * times_us["decode b1 kv2048"]
    assert not report["skipped"]


def test_a_long_prompts_step_says_that_it_is_one_chunk(tmp_path):
    options = ("--soc", "A3", "--batch-sizes", "1", "--context-lengths", "8192,65536")
    _, report = imported(tmp_path, "long_prompt_config", *options)
    names = [step["name"] for step in report["steps"]]
    assert names[:2] == ["prefill 8192", "prefill 65536 last chunk"]


def test_a_step_that_lacks_an_op_says_so_on_its_own_line(tmp_path):
    config = json.loads(shared("cases/serving/long_prompt_config.json").read_text())
    path, workload = tmp_path / "config.json", tmp_path / "w.yaml"
    path.write_text(json.dumps(config | {"layer_types": ["full_attention", "retention"]}))
    run("import", path, "--soc", "950", "--tp", "2", "-o", workload)
    lines = [line for line in run("estimate", workload).stdout.splitlines() if "Step " in line]
    assert len(lines) == 3
    assert all("without the skipped retention, all-reduce" in line for line in lines)
    run("report", workload, "-o", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("without the skipped retention") == 3
    whole = run("estimate", shared("cases/serving/sparse_config.json"), "--soc", "A3")
    assert "without the skipped" not in whole.stdout
