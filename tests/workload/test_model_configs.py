import json

import pytest

from support.reference import ROOT
from tilefwk.base.errors import InputError
from tilefwk.workload import ServingShape, load, workload_from_model, write_workload

QWEN = json.loads((ROOT / "examples" / "qwen3-32b.json").read_text())
DEEPSEEK = json.loads((ROOT / "examples" / "deepseek-v3.json").read_text())
QWEN_MOE = {  # Qwen3-30B-A3B
    **QWEN,
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@pytest.fixture
def ops(tmp_path):
    def ops(config, **serving):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(config))
        workload = workload_from_model(path, "910B2", ServingShape(**serving))
        return {op.name: op for op in workload.ops}

    return ops


@pytest.mark.parametrize(
    ("config", "billions"), [(QWEN, 32.8), (DEEPSEEK, 671.0), (QWEN_MOE, 30.5)]
)
def test_a_steps_weights_add_up_to_the_published_size(ops, config, billions):
    step = [op for name, op in ops(config).items() if name.startswith("decode b1 ")]
    weights = sum(op.count * op.b.elements for op in step if op.kind == "matmul")
    embedding = config["vocab_size"] * config["hidden_size"]
    assert (weights + embedding) / 1e9 == pytest.approx(billions, abs=0.06)


def test_tensor_parallelism_splits_heads_and_columns(ops):
    found = ops(QWEN, tensor_parallel=4, batch_sizes=(8,), context_lengths=(1000,))
    attention, qkv = found["decode b8 attention kv1000"], found["decode b8 qkv_proj"]
    assert (attention.q_heads, attention.kv_heads, attention.batch) == (16, 2, 8)
    assert (qkv.m, qkv.n, qkv.k, qkv.count) == (8, 2560, 5120, 64)
    assert found["prefill 1000 down_proj"].k == 6400


def test_kv_heads_are_copied_where_there_are_too_few(ops):
    assert ops(QWEN, tensor_parallel=16)["decode b1 attention kv4096"].kv_heads == 1


def test_w8a8_quantises_the_linear_layers_only(ops):
    found = ops(QWEN, w8a8=True)
    assert found["decode b1 o_proj"].dtype == ("int8", "int8")
    assert found["decode b1 o_proj quant"].inputs == ((1, 8192),)
    assert found["decode b1 lm_head"].dtype == ("bf16", "bf16")


def test_deepseek_has_mla_dense_layers_and_experts(ops):
    found = ops(DEEPSEEK, tensor_parallel=8, expert_parallel=32, w8a8=True, batch_sizes=(16,))
    decode, prefill = found["decode b16 attention kv4096"], found["prefill 4096 attention kv4096"]
    assert (decode.q_heads, decode.kv_heads, decode.head_dim, decode.head_dim_v) == (
        16,
        1,
        576,
        512,
    )
    assert (prefill.kv_heads, prefill.head_dim, prefill.head_dim_v) == (16, 192, 128)
    assert found["decode b16 gate_up_proj"].count == 3
    assert found["decode b16 shared down_proj"].count == 58
    experts = found["decode b16 experts gate_up_proj"]
    # 4 batches of 16 tokens choose 8 of 256 each: 16 rows here, and 87% of the experts are busy.
    assert (experts.group_tokens, experts.n) == ((3, 3, 2, 2, 2, 2, 2, 0), 4096)


def test_a_long_prompt_is_prefilled_in_chunks(ops):
    op = ops(QWEN, context_lengths=(10**6,))["prefill 1000000 last chunk attention kv1000000"]
    assert (op.q_lens, op.kv_lens) == (8192, 10**6)


def test_families_differ_in_bias_norms_and_windows(ops):
    older = {key: value for key, value in QWEN.items() if key not in ("attention_bias", "head_dim")}
    qwen2, llama = ops(older | {"model_type": "qwen2"}), ops(older | {"model_type": "llama"})
    assert qwen2["decode b1 qkv_proj"].bias and not llama["decode b1 qkv_proj"].bias
    assert "decode b1 q_norm" in ops(QWEN) and "decode b1 q_norm" not in llama
    assert llama["decode b1 attention kv4096"].head_dim == 80
    mistral = ops(QWEN | {"model_type": "mistral", "sliding_window": 1024})
    assert mistral["decode b1 windowed attention kv4096"].pre_token == 1023


def test_a_nested_text_config_is_found(ops):
    nested = {"model_type": "qwen3_vl", "text_config": QWEN | {"model_type": "qwen3_vl_text"}}
    assert ops(nested) == ops(QWEN)


def test_load_uses_the_defaults_and_the_result_can_be_written(ops, tmp_path):
    workload = load(ROOT / "examples" / "deepseek-v3.json", "910B2")
    assert workload.ops == tuple(ops(DEEPSEEK).values())
    write_workload(workload, tmp_path / "model.yaml")
    assert load(tmp_path / "model.yaml").ops == workload.ops


@pytest.mark.parametrize(
    ("config", "serving", "words"),
    [
        (QWEN, {"tensor_parallel": 3}, "3 chips cannot share"),
        (QWEN, {"expert_parallel": 2}, "no experts"),
        (QWEN, {"batch_sizes": (0,)}, "batch size cannot be 0"),
        (DEEPSEEK, {"expert_parallel": 3}, "256 experts"),
        (DEEPSEEK, {"expert_parallel": 4, "tensor_parallel": 6}, "multiple"),
        (QWEN | {"model_type": "jamba", "attn_layer_period": 8}, {}, "attn_layer_period: .*jamba"),
        (QWEN | {"hidden_size": None}, {}, "`hidden_size` is missing"),
        (QWEN | {"num_attention_heads": 0}, {}, "line 1, num_attention_heads"),
        ({"soc": "910B2", "ops": []}, {}, "not a model's config"),
    ],
)
def test_what_cannot_be_served_is_refused(ops, config, serving, words):
    with pytest.raises(InputError, match=words):
        ops(config, **serving)
