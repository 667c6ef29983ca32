import pytest

from support.models import (
    CONFIGS,
    FAMILIES,
    LLAMA_70B,
    by_name,
    read_config,
    skipped_counts,
    step_ops,
)
from support.reference import shared
from tilefwk.base.errors import InputError
from tilefwk.workload import load


def attention_counts(workload):
    found = by_name(workload).items()
    cores = ((name.split(" kv")[0], op.count) for name, op in found)
    return {name: count for name, count in cores if name.endswith(("attention", "indexer"))}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_weights_agree_with_its_config(tmp_path, name):
    config = CONFIGS[name]
    workload = read_config(tmp_path, config)
    assert workload.memory.weights_bytes == 2 * FAMILIES[name]["weights"]
    for step in ("prefill 4096", "decode b32"):
        ops = step_ops(workload, step)
        rest = FAMILIES[name]["weights"]
        rest -= sum(op.count * op.b.elements for op in ops if op.kind == "matmul")
        output = by_name(workload, step)["lm_head"]
        by_layer = config.get("hidden_size_per_layer_input", 0) * config.get("num_hidden_layers", 0)
        assert rest - output.n * by_layer in (0, output.b.elements)  # an embedding, unless tied


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("deepseek_v32", {"indexer": 61, "sparse attention": 61}),
        ("glm_moe_dsa", {"indexer": 21, "sparse attention": 78}),
        ("qwen3_next", {"attention": 12, "linear attention": 36}),
        ("minimax", {"attention": 1, "linear attention": 3}),
        ("gpt_oss", {"attention": 12, "windowed attention": 12}),
        ("gemma3", {"attention": 10, "windowed attention": 52}),
        ("llama4", {"attention": 12, "chunked attention": 36}),
    ],
)
def test_each_layer_is_modelled_as_what_it_is(tmp_path, name, attention):
    workload = read_config(tmp_path, CONFIGS[name])
    assert (attention_counts(workload), skipped_counts(workload)) == (attention, {})


def test_fields_outrank_the_model_type(tmp_path, caplog):
    sparse = read_config(tmp_path, CONFIGS["deepseek_v32"] | {"model_type": "deepseek_v3"})
    assert attention_counts(sparse) == {"indexer": 61, "sparse attention": 61}
    types = ["full_attention", "mamba", "linear_attention", "mamba"] * 20
    hybrid = read_config(tmp_path, LLAMA_70B | {"layer_types": types})
    assert attention_counts(hybrid) == {"attention": 20}
    assert skipped_counts(hybrid) == {"mamba": 40, "linear attention": 20}
    assert "'mamba' is skipped in 40 of 80 layers" in caplog.text


def test_linear_layers_under_another_familys_name():
    workload = load(shared("cases/outside/linear_attention_config.json"), "A3")
    assert attention_counts(workload) == {"attention": 2, "linear attention": 6}
    assert not workload.skipped
    assert by_name(workload)["qkv_proj"].n == (2 * 16 + 2 + 2) * 256


def test_a_query_sees_only_its_own_chunk(tmp_path):
    workload = read_config(tmp_path, CONFIGS["llama4"], context_lengths=(10_000,))
    prefill = by_name(workload, "prefill 10000 last chunk")["chunked attention kv10000"]
    assert (prefill.q_lens, prefill.kv_lens) == ((6384, 1808), (8192, 1808))
    assert by_name(workload)["chunked attention kv10000"].kv_lens == 1808


def test_a_nested_model_takes_its_familys_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    config = {"model_type": "gemma3", "vision_config": {"patch_size": 14}, "dtype": "float16"}
    workload = read_config(tmp_path, config | {"text_config": text | {"intermediate_size": 10240}})
    assert workload.memory.weights_bytes / 2e9 == pytest.approx(3.88, abs=0.005)  # Gemma 3 4B
    assert skipped_counts(workload) == {"vision model": 1}
    assert by_name(workload)["lm_head"].dtype == ("fp16", "fp16")
    twice = {"model_type": "omni", "thinker_config": {"llm_config": LLAMA_70B}}
    assert read_config(tmp_path, twice).ops == read_config(tmp_path, LLAMA_70B).ops


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"model_type": "qwen3_6", "loops": 4},
            "loops: tilefwk knows neither the family 'qwen3_6' nor .*; give tilefwk a profile",
        ),
        ({"mamba_d_state": 16}, "mamba_d_state: this key gives the model layers"),
        ({"linear_num_value_heads": 32}, "`layer_types` is missing"),
        ({"layer_types": ["full_attention"]}, "1 entries for 80 layers"),
        ({"layer_types": "full_attention"}, "layer_types: .* give a list"),
        ({"layer_types": ["sliding_attention"] * 80}, "`sliding_window` is missing"),
        ({"attn_output_gate": "true"}, "without quotes"),
    ],
)
def test_a_refusal_names_its_cause_and_no_other_family(tmp_path, fields, words):
    with pytest.raises(InputError, match=words) as caught:
        read_config(tmp_path, LLAMA_70B | fields)
    assert "did you mean" not in str(caught.value)


def test_a_diffusion_model_is_told_to_bring_a_profile():
    with pytest.raises(InputError, match=r"diffusion model's config.*a profile of it"):
        load(shared("cases/outside/diffusion_config.json"), "A3")
