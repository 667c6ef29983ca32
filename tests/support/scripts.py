"""Serve scripts for a model of Qwen3-32B's sizes, or for a tiny one."""

import json
from pathlib import Path

from tilefwk.workload.server.script import open_script

QWEN = {
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
EXPERTS = QWEN | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 8,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 768,
}


def write_script(folder, text, config=QWEN, name="serve.sh"):
    """A text that starts with a dash is the flags of `vllm serve ./model`."""
    Path(folder, "model").mkdir(exist_ok=True)
    Path(folder, "model", "config.json").write_text(json.dumps(config))
    path = Path(folder, name)
    path.write_text(f"vllm serve ./model {text}\n" if text.lstrip("'")[:1] in "-" else text)
    return path


def write_traffic(folder, requests, name="traffic.csv"):
    path = Path(folder, name)
    rows = "".join(f"{prompt},{output}\n" for prompt, output in requests)
    path.write_text(f"ContextTokens,GeneratedTokens\n{rows}")
    return path


def resolved(folder, text, config=QWEN, soc="910B3", **options):
    return open_script(write_script(folder, text, config), soc, options).resolve()
