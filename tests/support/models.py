import json

import yaml

from support.reference import ROOT
from tilefwk.workload import ServingShape, workload_from_model

FAMILIES = yaml.safe_load((ROOT / "tests" / "fixtures" / "model-families.yaml").read_text())
CONFIGS = {name: family["config"] for name, family in FAMILIES.items()}
LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 28672,
    "vocab_size": 128256,
}


def read_config(folder, config, soc="910B2", **serving):
    (folder / "config.json").write_text(json.dumps(config))
    return workload_from_model(folder / "config.json", soc, ServingShape(**serving))


def step_ops(workload, step="decode b1"):
    return [op for op in workload.ops if op.step == step]


def by_name(workload, step="decode b1"):
    return {op.name.removeprefix(f"{step} "): op for op in step_ops(workload, step)}


def skipped_counts(workload):
    return {each.op: each.count for each in workload.skipped}
