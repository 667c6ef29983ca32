import json
from collections import Counter

import pytest

from support.models import CONFIGS, LLAMA_70B, by_name, read_config, step_ops
from support.reference import shared
from tilefwk.base.errors import InputError
from tilefwk.workload import load

INT8, FP8 = {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "type": "int", "group_size": 128}


def compressed(weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **more}


def dtypes(workload, name):
    counts = Counter()
    for op in step_ops(workload):
        if op.name == f"decode b1 {name}":
            counts["/".join(op.dtype)] += op.count
    return counts


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"quant_method": "ascend", "quantize": "w4a8_dynamic"}, "int8/int4"),
        ({"quant_method": "ascend", "model_quant_type": "W8A16"}, "bf16/int8"),
        ({"w_bit": 8, "a_bit": 8, "dev_type": "npu"}, "int8/int8"),
        (compressed(INT8, INT8, ignore=["lm_head"]), "int8/int8"),
        (compressed(INT4), "bf16/int4"),
        (compressed(FP8, FP8), "fp8/fp8"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8/fp8"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8/fp8"),
        ({"quant_method": "gptq", "bits": 8, "quantize": "w8a8"}, "bf16/int8"),
        ({"quant_method": "awq", "bits": 4, "modules_to_not_convert": None}, "bf16/int4"),
        (None, "bf16/bf16"),
    ],
)
def test_the_usual_forms_give_their_dtypes(tmp_path, caplog, stated, expected):
    workload = read_config(tmp_path, LLAMA_70B | {"quantization_config": stated}, "950")
    assert dtypes(workload, "qkv_proj") == dtypes(workload, "down_proj") == {expected: 80}
    assert dtypes(workload, "lm_head") == {"bf16/bf16": 1}
    assert ("qkv_proj quant" in by_name(workload)) == (not expected.startswith("bf16"))
    assert not caplog.text


def test_a_quantize_key_gives_the_scheme_where_nothing_else_does(tmp_path, caplog):
    path = shared("cases/outside/w8a8_config.json")
    workload, config = load(path, "A3"), json.loads(path.read_text())
    del config["quantization_config"]
    assert dtypes(workload, "o_proj") == {"int8/int8": 8}
    assert workload.ops == read_config(tmp_path, config, "A3").ops and not caplog.text


@pytest.mark.parametrize(
    "stated",
    [
        compressed(INT4, ignore=[r"re:.*layers\.[01]\.mlp\.down.*", "re:.*mlp.gate$"]),
        {
            "quant_method": "awq",
            "modules_to_not_convert": [
                "mlp.gate",
                "model.layers.0.mlp.down_proj",
                "layers.1.*.down_proj",
                "vision_tower.layers.2.mlp.down_proj",
            ],
        },
        {"quant_method": "gptq", "dynamic": {r"-:.*\.[01]\.mlp\.down_proj": {}}},
        {"quantize": "w4a16"} | {f"model.layers.{i}.mlp.down_proj.weight": "FLOAT" for i in (0, 1)},
    ],
)
def test_modules_that_are_left_out_stay_16_bit(tmp_path, stated):
    workload = read_config(tmp_path, LLAMA_70B | {"quantization_config": stated})
    assert dtypes(workload, "down_proj") == {"bf16/bf16": 2, "bf16/int4": 78}
    assert dtypes(workload, "gate_up_proj") == {"bf16/int4": 80}


def test_the_vendors_description_beside_the_config_is_read(tmp_path):
    path = tmp_path / "quant_model_description.json"
    tensors = {f"model.layers.{i}.self_attn.o_proj.weight": "W8A8" for i in range(1, 80)}
    path.write_text(json.dumps(tensors | {"model.layers.0.self_attn.o_proj.weight": "FLOAT"}))
    assert dtypes(read_config(tmp_path, LLAMA_70B), "o_proj") == {"int8/int8": 79, "bf16/bf16": 1}
    path.write_text("[")
    with pytest.raises(InputError, match=r"description\.json.*not a JSON object"):
        read_config(tmp_path, LLAMA_70B)


def test_gpt_oss_has_4_bit_experts_only(tmp_path):
    stated = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    workload = read_config(tmp_path, CONFIGS["gpt_oss"] | {"quantization_config": stated})
    assert dtypes(workload, "o_proj") == {"bf16/bf16": 24}
    assert dtypes(workload, "experts down_proj") == {"bf16/int4": 24}
    assert workload.memory.weights_bytes / 2**30 == pytest.approx(12.8, abs=0.05)  # as published


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"quant_method": "fp8"}, "fp8, which Ascend910B2 cannot multiply"),
        ({"quant_method": "ascend"}, "'ascend' names no dtypes"),
        ({"quant_method": "gptq", "bits": 3}, "'w3a16' names no dtypes"),
        ({"levels": 3}, "'quantization_config' names no dtypes"),
    ],
)
def test_a_scheme_that_cannot_be_used_is_named(tmp_path, caplog, stated, words):
    config = LLAMA_70B | {"quantization_config": stated}
    op = by_name(read_config(tmp_path, config))["o_proj"]
    assert op.dtype == ("bf16", "bf16") and words in op.assumed[0] and words in caplog.text
    assert dtypes(read_config(tmp_path, config, w8a8=True), "o_proj") == {"int8/int8": 80}


@pytest.mark.parametrize("pattern", ["re:(", "re:(.*)*x"])
def test_a_broken_or_slow_pattern_is_refused(tmp_path, pattern):
    with pytest.raises(InputError, match="quantization_config: the pattern"):
        read_config(tmp_path, LLAMA_70B | {"quantization_config": {"ignore": [pattern]}})
