"""The plugin against vLLM's own runners and batch classes, on the CPU: `make test-vllm`.

vLLM loads the plugin through its entry point. The device, model and scheduler are stand-ins.
"""

import inspect
import sys
from dataclasses import replace
from importlib.metadata import version
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from support.vllm_traffic import (
    MOST_TOKENS,
    PAGE,
    VOCABULARY,
    Traffic,
    install_metadata,
    model_config,
)

STEPS, MOST_REQUESTS, CPU = 3000, 40, torch.device("cpu")
torch.set_num_threads(1)  # the tensors are tiny
IS_OLDER_RELEASE = version("vllm").startswith("0.27")


@pytest.fixture(scope="module", autouse=True)
def plugin(tmp_path_factory):
    """vllm-ascend itself needs an NPU, so only its version is here."""
    folder = tmp_path_factory.mktemp("vllm")
    install_metadata(folder, "vllm-ascend", f"{version('vllm')}rc1")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
        own = {"TILEFWK_ORDER": "1", "VLLM_PLUGINS": "tilefwk_order"}
        patch.delenv("TILEFWK_DB", raising=False)
        for name, value in (quiet | own).items():
            patch.setenv(name, value)
        from vllm.platforms import current_platform
        from vllm.plugins import load_general_plugins

        patch.setattr(type(current_platform), "get_device_name", lambda *_: "Ascend910B2")
        load_general_plugins()
        yield


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEFWK_HOME", str(tmp_path))


def engine_config():
    from vllm.config import CacheConfig, CompilationConfig, ModelConfig, ParallelConfig, VllmConfig

    model = model_config()
    assert all(name in inspect.getsource(ModelConfig) for name in vars(model))
    parallel = ParallelConfig()
    parallel.tensor_parallel_size = 2
    graphs = CompilationConfig(
        cudagraph_mode="FULL_DECODE_ONLY", cudagraph_capture_sizes=[8, 16, 24, 32, 40]
    )
    parts = {"model_config": model, "parallel_config": parallel, "compilation_config": graphs}
    parts |= {"cache_config": CacheConfig(), "additional_config": {}, "speculative_config": None}
    assert parts.keys() <= VllmConfig.__dataclass_fields__.keys()
    return SimpleNamespace(**parts)


def bare(runner_class, **attributes):
    """Without its constructor, which wants a device."""
    runner = object.__new__(runner_class)
    vars(runner).update(vllm_config=engine_config(), device=CPU, **attributes)
    return runner


def sampling_of(request):
    from vllm import SamplingParams

    number = request.number
    return SamplingParams(
        temperature=0.5 + number % 64 / 64,
        top_k=1 + number % 500,
        top_p=0.5 + number % 32 / 64,
        presence_penalty=number % 16 / 16,
        seed=number if number % 3 else None,
        logit_bias={number % VOCABULARY: 5.0},
        allowed_token_ids=[number % VOCABULARY] if number % 2 else None,
        max_tokens=MOST_TOKENS,
    )


def scheduler_output(traffic, finished, new, tokens):
    from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput

    old = [traffic.running[name] for name in tokens if traffic.running[name] not in new]
    return replace(
        SchedulerOutput.make_empty(),
        finished_req_ids=finished,
        num_scheduled_tokens=dict(tokens),
        total_num_scheduled_tokens=sum(tokens.values()),
        scheduled_new_reqs=[
            NewRequestData(
                req_id=each.name,
                prompt_token_ids=each.tokens[:],
                prefill_token_ids=each.tokens[:],
                mm_features=[],
                sampling_params=sampling_of(each),
                pooling_params=None,
                block_ids=(each.pages[:],),
                num_computed_tokens=0,
                lora_request=None,
            )
            for each in new
        ],
        scheduled_cached_reqs=replace(
            CachedRequestData.make_empty(),
            req_ids=[each.name for each in old],
            new_block_ids=[(each.new_pages,) if each.new_pages else None for each in old],
            num_computed_tokens=[each.computed for each in old],
            num_output_tokens=[len(each.tokens) - each.prompt_tokens for each in old],
        ),
    )


def assert_counted(runner, steps):
    from tilefwk.storage.database import Database
    from tilefwk.storage.usage import read_counters

    counting = runner._tilefwk_order._engine._counters
    counting.opening.join()
    counting.add()
    counting.cache.close()
    counters = read_counters(Database())
    print(f"\nvLLM {version('vllm')}: {counters}")
    assert counters["order_steps"] == steps
    assert 0 < counters["order_swaps"] < 0.3 * counters["order_steps"]
    assert counters["order_saved_us"] > 0


def older_runner():
    from vllm.v1.sample.logits_processor import LogitBiasLogitsProcessor, LogitsProcessors
    from vllm.v1.worker.gpu_input_batch import InputBatch
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    sizes = MOST_REQUESTS, MOST_TOKENS, 8192, CPU, VOCABULARY, [PAGE], [PAGE], [MOST_TOKENS // PAGE]
    biases = LogitsProcessors([LogitBiasLogitsProcessor(None, CPU, False)])
    return bare(
        GPUModelRunner,
        input_batch=InputBatch(*sizes, logitsprocs=biases),
        kv_cache_config=SimpleNamespace(kv_cache_groups=[None]),
        reorder_batch_threshold=1,
        late_interaction_runner=MagicMock(),
        speculative_config=None,
        requests={},
        num_prompt_logprobs={},
        encoder_cache={},
        uses_xdrope_dim=0,
        **dict.fromkeys(
            ("is_pooling_model", "uses_mrope", "use_async_spec_decode", "use_async_scheduling"),
            False,
        ),
    )


def assert_each_keeps_its_own(batch, traffic, tokens):
    assert sorted(batch.req_ids) == sorted(tokens)
    sampling, table = batch.sampling_metadata, batch.block_table[0]
    (biases,) = batch.logitsprocs.all
    logits = biases.apply(torch.zeros(batch.num_reqs, VOCABULARY))
    favoured, pages = logits.argmax(1).tolist(), table.get_numpy_array()
    floats = torch.stack([sampling.temperature, sampling.top_p, sampling.top_k], 1).tolist()
    for at, name in enumerate(batch.req_ids):
        request = traffic.running[name]
        number, length = request.number, len(request.tokens)
        assert batch.req_id_to_index[name] == at
        assert batch.num_computed_tokens_cpu[at] == request.computed
        assert batch.num_tokens_no_spec[at] == length
        assert batch.token_ids_cpu[at, :length].tolist() == request.tokens
        assert batch.req_output_token_ids[at] == request.tokens[request.prompt_tokens :]
        assert pages[at, : table.num_blocks_per_row[at]].tolist() == request.pages
        assert floats[at] == [0.5 + number % 64 / 64, 0.5 + number % 32 / 64, 1 + number % 500]
        assert batch.presence_penalties_cpu[at] == number % 16 / 16
        assert favoured[at] == number % VOCABULARY
        seed = sampling.generators[at].initial_seed() if at in sampling.generators else None
        assert seed == (number if number % 3 else None)


def sample_a_token(runner, traffic):
    """As the runner does after a forward pass."""
    batch = runner.input_batch
    for at, name in enumerate(batch.req_ids):
        request, known = traffic.running.get(name), batch.num_tokens_no_spec[at]
        if request and len(request.tokens) > known:
            batch.token_ids_cpu[at, known] = request.tokens[-1]
            batch.num_tokens_no_spec[at] += 1
            runner.requests[name].output_token_ids.append(request.tokens[-1])


def allowed_tokens(batch):
    mask = batch.allowed_token_ids_mask_cpu_tensor
    return {} if mask is None else dict(zip(batch.req_ids, map(bytes, mask.numpy()), strict=False))


@pytest.mark.skipif(not IS_OLDER_RELEASE, reason="this release has only the newer runner")
def test_the_older_runner(monkeypatch):
    from vllm.v1.worker import gpu_model_runner

    monkeypatch.setattr(gpu_model_runner, "get_pp_group", lambda: MagicMock(is_last_rank=True))
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "PIN_MEMORY" in vars(module):
            monkeypatch.setattr(module, "PIN_MEMORY", False)
    ours, stock, traffic = older_runner(), older_runner(), Traffic(1, MOST_REQUESTS)
    stock._tilefwk_order, busiest, batch = None, np.zeros(2), ours.input_batch
    swap_as_vllm = gpu_model_runner.reorder_batch_to_split_decodes_and_prefills
    allowed = {}

    def swap_and_note(input_batch, *arguments, **named):
        swap_as_vllm(input_batch, *arguments, **named)
        allowed[input_batch is batch] = allowed_tokens(input_batch)

    monkeypatch.setattr(gpu_model_runner, swap_as_vllm.__name__, swap_and_note)
    for step in traffic.steps(STEPS):
        for runner in (ours, stock):
            sample_a_token(runner, traffic)
            runner._update_states(scheduler_output(traffic, *step))
        assert_each_keeps_its_own(batch, traffic, step[2])
        assert allowed_tokens(batch) == allowed[True]  # as they were before our swaps
        decodes = [traffic.running[name].is_decode for name in batch.req_ids]
        assert decodes == sorted(decodes, reverse=True)
        busiest += [traffic.busiest_seat(each.input_batch.req_ids) for each in (ours, stock)]
    assert busiest[0] < 0.85 * busiest[1]
    assert_counted(ours, STEPS)


def test_the_newer_runner(monkeypatch):
    from vllm.v1.worker.gpu import buffer_utils, model_runner
    from vllm.v1.worker.gpu.states import RequestState

    monkeypatch.setattr(buffer_utils, "is_uva_available", lambda: True)
    monkeypatch.setattr(buffer_utils, "get_accelerator_view_from_cpu_tensor", lambda tensor: tensor)
    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *sizes, pin_memory=False, **k: zeros(*sizes, **k))
    states, pages = RequestState(MOST_REQUESTS, MOST_TOKENS, 8192, 0, VOCABULARY, CPU), {}
    runner = bare(
        model_runner.GPUModelRunner,
        req_states=states,
        block_tables=SimpleNamespace(
            append_block_ids=lambda at, new, **_: pages[at].extend(new[0])
        ),
        decode_query_len=1,
        use_pp=False,
        pcp_manager=None,
    )
    traffic, busiest = Traffic(2, MOST_REQUESTS), np.zeros(2)
    for finished, new, tokens in traffic.steps(STEPS):
        for name in finished:
            states.remove_request(name)
        for each in new:
            states.add_request(each.name, each.prompt_tokens, each.tokens[:], 0, 2000)
            pages[states.req_id_to_index[each.name]] = each.pages[:]
        slots_before = dict(states.req_id_to_index)
        runner.update_requests(output := scheduler_output(traffic, finished, new, tokens))
        if IS_OLDER_RELEASE:  # the first lines of `prepare_inputs`, whose others need a device
            names = model_runner.sort_batch_req_ids(output.num_scheduled_tokens, 1)
            slots = [states.req_id_to_index[name] for name in names]
        else:
            gathered, _ = runner.gather_batch_req_state(output, False)
            names, slots = gathered.req_ids, gathered.idx_mapping_np.tolist()
            assert gathered.num_scheduled_tokens.tolist() == [tokens[name] for name in names]
        assert output.num_scheduled_tokens == tokens
        assert slots == [slots_before[name] for name in names]
        for name, slot in zip(names, slots, strict=True):
            assert states.num_computed_tokens_np[slot] == traffic.running[name].computed
            assert pages[slot] == traffic.running[name].pages
        assert [tokens[name] for name in names] == sorted(tokens.values())
        orders = names, sorted(tokens, key=tokens.get)
        busiest += [busiest_core(traffic, each, tokens) for each in orders]
    assert busiest[0] < 0.85 * busiest[1]
    assert_counted(runner, STEPS)


def busiest_core(traffic, names, tokens):
    """On the packed path, a core has whole requests, and a last round of up to 12 is split."""
    padded = -(-len(names) // 8) * 8
    if IS_OLDER_RELEASE or padded < 24 or max(tokens.values()) > 1:
        return traffic.busiest_seat(names)
    keys, loads = [traffic.running[name].computed for name in names], [0] * 24
    for at, length in enumerate(keys):
        for head in range(4):
            loads[(4 * at + head if padded == 32 and at >= 24 else at) % 24] += length
    return max(loads)
