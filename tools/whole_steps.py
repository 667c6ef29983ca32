"""Whole steps and whole runs against published times, and what reordering gains on real traces."""

import json
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import timings

import tilefwk
from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.hardware import find_chip
from tilefwk.workload.model.served import served_model
from tilefwk.workload.model.serving_shape import Batch, Deployment

TARGET = 0.15
# A model's config in the reference folder, or a relative's with the sizes that differ. Those sizes
# are not in the folder; they add up to each model's published count of parameters.
_QWEN_30B = {"num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32}
_GLM = {
    "model_type": "glm4_moe",
    **{"num_hidden_layers": 92, "hidden_size": 5120, "num_attention_heads": 96},
    **{"num_key_value_heads": 8, "n_routed_experts": 160, "n_shared_experts": 1},
    **{"first_k_dense_replace": 3, "num_nextn_predict_layers": 1, "vocab_size": 151552},
    **{"use_qk_norm": True, "partial_rotary_factor": 0.5, "attention_bias": True},
}
_QWQ = {"model_type": "qwen2", "num_attention_heads": 40, "intermediate_size": 27648}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "DeepSeek-V3": ("deepseek-ai--DeepSeek-R1", {}),
    "GLM-4.7": ("Qwen--Qwen3-235B-A22B", _GLM | {"num_experts": None}),
    "Kimi-K2": ("moonshotai--Kimi-K2.5", {}),
    "MiniMax-M2": ("nvidia--MiniMax-M2.5-NVFP4", {}),
    "MiniMax-M3": ("nvidia--MiniMax-M3-NVFP4", {}),
    "QwQ-32B": ("Qwen--Qwen3-32B", _QWQ),
    "Qwen3-235B": ("Qwen--Qwen3-235B-A22B", {}),
    "Qwen3-30B": ("Qwen--Qwen3-235B-A22B", _QWEN_30B | {"moe_intermediate_size": 768}),
    "Qwen3-32B": ("Qwen--Qwen3-32B", {}),
    "Qwen3-8B": ("Qwen--Qwen3-8B", {}),
    "Qwen3.5-27B": ("Qwen--Qwen3.5-27B", {}),
}
_CHIPS = {"560T": "910_9362", "752T": "910_9382", "A2": "910B2", "A3": "910_9382"}
_UNSTATED_CONTEXT = 1024
_FLAGS = {
    "tp": "tensor-parallel-size",
    "dp": "data-parallel-size",
    "mnbt": "max-num-batched-tokens",
    "mns": "max-num-seqs",
    "mml": "max-model-len",
    "mem": "gpu-memory-utilization",
    "graph": "compilation-config.cudagraph_mode",
    "capture": "compilation-config.cudagraph_capture_sizes+",
}
SETUPS = {
    "Qwen3-32B, W8A8, TP 4": ("Qwen3-32B", "W8A8", "-tp 4"),
    "Qwen3-30B-A3B, bf16, TP 2": ("Qwen3-30B", "", "-tp 2"),
    "Qwen3-8B, bf16, TP 1": ("Qwen3-8B", "", ""),
}
TRACES = {
    "Azure chat": "AzureLLMInferenceTrace_conv.csv",
    "Azure code": "AzureLLMInferenceTrace_code.csv",
    "Mooncake chat": "conversation_trace.jsonl",
    "Mooncake synthetic": "synthetic_trace.jsonl",
}
CLIENTS = (32, 64)


class Score(NamedTuple):
    group: str
    model: str
    ratio: float  # the simulated time over the measured one


def _family(name: str) -> str:
    return next(each for each in MODELS if name.rpartition("/")[2].startswith(each))


def _chip(text: str) -> str:
    return next(chip for word, chip in _CHIPS.items() if word in text)


def _write_config(reference: Path, model: str, quantisation: str, folder: Path) -> Path:
    """Write a model's config with the dtypes of one run, of which only the name is published."""
    name, changes = MODELS[model]
    config = json.loads((reference / f"data/models/configs/{name}.json").read_text()) | changes
    is_native = "Thinking" in quantisation  # it ships in int4, as the config says
    for section in () if is_native else (config, config.get("text_config", {})):
        section.pop("quantization_config", None)
    if words := [word for word in ("w8a8", "w4a8") if word in quantisation.lower()]:
        experts = {f"model.layers.{layer}.mlp.experts.weight": words[0] for layer in range(100)}
        config["quantization_config"] = {"model_quant_type": "w8a8", **experts}
    path = folder / "config.json"
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return path


def step_scores(reference: Path, folder: Path) -> Iterator[Score]:
    for row in timings.table(reference, "step_times", "serving"):
        chips, ranks, drafts, q_len = (int(row[key]) for key in ("chips", "tp", "mtp", "q_len"))
        path = _write_config(reference, family := _family(row["model"]), row["quant"], folder)
        deployment = Deployment(
            ranks, int(row["ep"]), data_parallel=chips // ranks, draft_tokens=drafts
        )
        model = served_model(path, find_chip(soc := _chip(row["device"])), deployment)
        requests = ceil_div(int(row["requests"]), deployment.data_parallel)
        keys = q_len + int(row["context"] or _UNSTATED_CONTEXT)
        step = model.step("step", Batch((q_len,) * requests, (keys,) * requests))
        time_us = tilefwk.estimate(tilefwk.make_workload(step.ops, soc)).default_us
        group = "Decode steps" if q_len <= 1 + drafts else "Prefill steps"
        yield Score(group, family, time_us / 1000 / float(row["step_ms"]))


def run_scores(reference: Path, folder: Path) -> Iterator[Score]:
    """Score the baselines that decode in graphs, with no drafts, split or cached prompts."""
    for row in timings.table(reference, "e2e_nightly_baselines", "serving"):
        has_more = any(row[key] not in ("", "0") for key in ("eager", "pd", "spec", "prefix_pct"))
        if has_more or row["family"] == "310P" or row["out_len"] == "1":
            continue
        _write_config(reference, family := _family(row["model"]), row["model"], folder)
        words = [
            word for key, flag in _FLAGS.items() if row[key] for word in (f"--{flag}", row[key])
        ]
        script, traffic = folder / "serve.sh", folder / "traffic.csv"
        script.write_text(shlex.join(["vllm", "serve", ".", *words, *["-ep"] * int(row["ep"])]))
        line = f"{row['in_len']},{row['out_len']}\n"
        traffic.write_text("ContextTokens,GeneratedTokens\n" + line * int(row["prompts"]))
        options = {"traffic": traffic, "clients": int(row["concurrency"])}
        server = tilefwk.estimate(tilefwk.load(script, _chip(row["family"]), **options)).server
        if server.largest_captured_batch >= min(server.max_num_seqs, server.run.mean_batch):
            yield Score("Runs", family, float(row["out_tok_s"]) / server.times.tokens_per_second)


def scores(reference: Path) -> list[Score]:
    with tempfile.TemporaryDirectory() as folder:
        return [*step_scores(reference, Path(folder)), *run_scores(reference, Path(folder))]


def held_out(all_scores: Sequence[Score]) -> list[Score]:
    """Scale each model's times by one factor, which is fitted to the rows of all other models."""
    return [
        each._replace(
            ratio=each.ratio / median(o.ratio for o in all_scores if o.model != each.model)
        )
        for each in all_scores
    ]


def score_table(reference: Path) -> Iterator[list[object]]:
    def cell(own: Sequence[Score]) -> str:
        errors = [abs(each.ratio - 1) for each in own]
        return "{:.0%} ({:.0%})".format(*np.percentile(errors, [50, 90]))

    shipped = scores(reference)
    scaled = held_out(shipped)
    yield [
        *("Measured", "Rows", "Models", "Simulated / measured", "Shipped"),
        *("Scaled, with the model held out", "Target"),
    ]
    for group in (*dict.fromkeys(each.group for each in shipped), "All"):
        own, others = ([e for e in rows if group in (e.group, "All")] for rows in (shipped, scaled))
        ratios = [each.ratio for each in own]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        models = len({each.model for each in own})
        yield [group, len(own), models, spread, cell(own), cell(others), f"{TARGET:.0%}"]


def gain_table(reference: Path) -> Iterator[list[object]]:
    """Tune each set-up on each trace from an empty store, and give the whole run's stock gain."""
    yield ["Server", *TRACES]
    everything = []
    for name, (model, quantisation, flags) in SETUPS.items():
        cells = []
        with tempfile.TemporaryDirectory() as folder:
            _write_config(reference, model, quantisation, Path(folder))
            (script := Path(folder, "serve.sh")).write_text(f"vllm serve . {flags}")
            for trace in TRACES.values():
                traffic, url = reference / "data/traffic" / trace, f"sqlite:///{folder}/store.db"
                runs = (tilefwk.load(script, "910B3", traffic=traffic, clients=n) for n in CLIENTS)
                gains = [tilefwk.tune(each, direct=True, url=url).stock_gain for each in runs]
                cells.append(" / ".join(f"{gain:.3f}" for gain in gains))
                everything += gains
        yield [name, *cells]
    print(
        f"gains of {min(everything):.3f} to {max(everything):.3f}, median {median(everything):.3f}"
    )
