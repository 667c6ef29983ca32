"""A small engine core with vLLM's names, for quick tests of the plugin's own logic.

It runs on a pretended clock. `against_vllm.py` has the real engine.
"""

import json
import random
import sys
from itertools import count
from types import SimpleNamespace as Fields

import numpy as np

from tilefwk.integrations.vllm import engine, register, settings

MODEL = {
    "model_type": "qwen3",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}


def install_metadata(folder, name, version):
    (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


class AscendAttentionBackendImpl:
    num_kv_heads, sliding_window = 4, None


def config(name="Qwen/Qwen3-8B", mode="NONE", sizes=(), **changes):
    """A rank of 28/4 heads. `changes` go by section, as in `model_config={"use_mla": True}`."""
    layers = {at: Fields(impl=AscendAttentionBackendImpl()) for at in range(28)}
    sections = {
        "model_config": {
            "model": name,
            "served_model_name": name,
            "hf_config": Fields(to_json_string=lambda use_diff: json.dumps(MODEL)),
            **dict.fromkeys(("use_mla", "is_hybrid", "is_encoder_decoder"), False),
            "runner_type": "generate",
            "dtype": "torch.bfloat16",
            "quantization": None,
            "max_model_len": 40960,
            "get_head_size": lambda: 128,
            "get_num_attention_heads": lambda _: 28,
            "get_num_kv_heads": lambda _: 4,
        },
        "parallel_config": {
            **{f"{way}_parallel_size": 1 for way in ("tensor", "pipeline", "data")},
            **{f"{way}_context_parallel_size": 1 for way in ("decode", "prefill")},
            "enable_expert_parallel": False,
        },
        "scheduler_config": {
            "max_num_seqs": 256,
            "max_num_batched_tokens": 2048,
            "async_scheduling": True,
        },
        "cache_config": {"cache_dtype": "auto", "num_gpu_blocks": 5000, "block_size": 128},
        "compilation_config": {
            "static_forward_context": layers,
            "cudagraph_mode": Fields(name=mode),
            "cudagraph_capture_sizes": list(sizes),
        },
        "observability_config": {},
    }
    built = {name: Fields(**own | changes.pop(name, {})) for name, own in sections.items()}
    return Fields(**built, **{"speculative_config": None, "additional_config": {}} | changes)


class OlderRunner:
    """Its batch lasts from step to step, with the decodes first."""

    reorder_batch_threshold = 1
    allowed_token_ids_mask_cpu_tensor = None

    def __init__(self):
        self.input_batch, self.req_ids, self.swaps = self, [], 0

    def run(self, step, requests):
        tokens, names = step.num_scheduled_tokens, self.req_ids
        names[:] = [each if each in tokens else None for each in names]
        for name in [each for each in tokens if each not in names]:
            at = names.index(None) if None in names else len(names)
            names[at : at + 1] = [name]
        while None in names:
            if (last := names.pop()) is not None:
                names[names.index(None)] = last
        self._tokens, self._requests, self.num_reqs = tokens, requests, len(names)
        self._may_reorder_batch(step)
        return list(names)

    def _may_reorder_batch(self, step):
        names, requests = self.req_ids, self._requests
        computed = {each: requests[each].num_computed_tokens - self._tokens[each] for each in names}

        def region(name):
            if not computed[name] or self._tokens[name] > 1:
                return 2 if computed[name] else 3
            return int(computed[name] < requests[name].num_prompt_tokens)

        due = sorted(map(region, names))
        wrong = [at for at, name in enumerate(names) if region(name) != due[at]]
        for at, name in zip(wrong, sorted([names[at] for at in wrong], key=region), strict=True):
            names[at] = name
        self.req_id_to_index = {name: at for at, name in enumerate(names)}
        self.num_computed_tokens_cpu = np.array([computed[each] for each in names])
        self.num_prompt_tokens = np.array([requests[each].num_prompt_tokens for each in names])

    def swap_states(self, one, other):
        names, self.swaps = self.req_ids, self.swaps + 1
        names[one], names[other] = names[other], names[one]
        self.req_id_to_index.update({names[one]: one, names[other]: other})


class NewerRunner:
    def run(self, step, _):
        return sorted(step.num_scheduled_tokens, key=step.num_scheduled_tokens.get)


class Scheduler:
    def __init__(self):
        self.requests, self.finished = {}, set()

    def schedule(self):
        tokens, computed, budget = {}, {}, 2048
        for name, each in self.requests.items():
            if budget:
                computed[name] = each.num_computed_tokens
                tokens[name] = min(max(each.num_prompt_tokens - computed[name], 1), budget)
                each.num_computed_tokens += tokens[name]
                budget -= tokens[name]
        cached = {name: done for name, done in computed.items() if done}
        finished, self.finished = self.finished, set()
        return Fields(
            num_scheduled_tokens=tokens,
            total_num_scheduled_tokens=sum(tokens.values()),
            scheduled_cached_reqs=Fields(req_ids=[*cached], num_computed_tokens=[*cached.values()]),
            scheduled_new_reqs=[
                Fields(req_id=name, num_computed_tokens=0) for name in tokens if name not in cached
            ],
            scheduled_spec_decode_tokens={},
            finished_req_ids=finished,
        )

    def update_from_output(self, output, _):
        for name in output.num_scheduled_tokens:
            each = self.requests[name]
            each.num_output_tokens += each.num_computed_tokens >= each.num_prompt_tokens
            if each.num_output_tokens == each.most_tokens:
                self.finished.add(self.requests.pop(name).request_id)


class Core:
    """`step_us(kv_lens)` gives a step's time, from its requests in the order that ran."""

    def __init__(self, monkeypatch, vllm_config, runners, step_us, seed):
        self.vllm_config, self.scheduler, self.step_us = vllm_config, Scheduler(), step_us
        self.workers = [Fields(vllm_config=vllm_config, model_runner=each) for each in runners]
        self.random, self._numbers, self.now = random.Random(seed), count(), 0.0
        self.tokens, self.lengths = 0, []
        monkeypatch.setattr(engine, "perf_counter", lambda: self.now)

    def collective_rpc(self, function):
        return [function(worker) for worker in self.workers]

    def add_request(self, request):
        self.scheduler.requests[request.request_id] = request

    def run(self, steps, clients=32, median_prompt=3000, answer_tokens=(200, 1000)):
        """Serves so many steps, and gives the key lengths of each in the order that ran."""
        draw, scheduler, ran = self.random, self.scheduler, []
        for _ in range(steps):
            while len(scheduler.requests) < clients:
                prompt = min(int(median_prompt * draw.lognormvariate(0, 0.9)) + 2, 30_000)
                sizes = {"num_prompt_tokens": prompt, "most_tokens": draw.randint(*answer_tokens)}
                self.lengths.append(tuple(sizes.values()))
                start = {"num_computed_tokens": 0, "num_output_tokens": 0, "arrival_time": 2e9}
                self.add_request(Fields(request_id=f"id {next(self._numbers)}", **sizes, **start))
            output = scheduler.schedule()
            order, *others = (w.model_runner.run(output, scheduler.requests) for w in self.workers)
            assert all(each == order for each in others), "the ranks differ"
            ran.append([scheduler.requests[name].num_computed_tokens for name in order])
            self.now += self.step_us(ran[-1]) / 1e6
            self.tokens += output.total_num_scheduled_tokens
            scheduler.update_from_output(output, Fields(req_ids=order))
        return ran

    def wait_for_the_store(self):
        """Has the background write now, and take the store's verdicts."""
        if plugin := getattr(self, "_tilefwk", None):
            plugin.writer.opening.join()
            if cache := plugin.writer.cache:
                cache.close()


def busiest_seat(kv_lens):
    """On a 910B2, the seats of 28/4 heads repeat every six positions."""
    return max(sum(kv_lens[seat::6]) for seat in range(6))


def start(
    monkeypatch,
    vllm_config=None,
    *,
    versions=("0.23.0", "0.23.0.post1"),
    chip="Ascend910B2",
    runners=(OlderRunner,),
    step_us=lambda kv_lens: 20_000,
    seed=0,
    **variables,
):
    """Loads the plugin as vLLM does, under these variables, and gives an engine core."""
    for name in ("TILEFWK_ORDER", "TILEFWK_RECORD"):
        monkeypatch.setenv(name, variables.get(name, ""))
    core_class = type("EngineCore", (Core,), {})
    modules = {
        "vllm": Fields(envs=Fields()),
        "vllm.platforms": Fields(current_platform=Fields(get_device_name=lambda: chip)),
        "vllm.v1.engine.core": Fields(EngineCore=core_class),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    installed = dict(zip(("vllm", "vllm-ascend"), versions, strict=False))
    monkeypatch.setattr(settings, "installed_versions", lambda: installed)
    register()
    return core_class(monkeypatch, vllm_config or config(), [r() for r in runners], step_us, seed)


def record(monkeypatch, steps, *arguments, clients=32, **options):
    """Leaves the recording of a server in the store."""
    core = start(monkeypatch, *arguments, **{"TILEFWK_RECORD": "1"} | options)
    core.ran = core.run(steps, clients)
    core.wait_for_the_store()
    return core
