"""The plugin's own logic, on small stand-ins for vLLM. `against_vllm.py` has the real classes."""

import importlib
import logging
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import numpy as np
import pytest

import tilefwk
from support.vllm_traffic import Traffic, install_metadata, model_config
from tilefwk.integrations.vllm import NEWER_RUNNER, OLDER_RUNNER, engine, register
from tilefwk.storage.database import Database
from tilefwk.storage.usage import read_counters

SOURCES = {
    "vllm.platforms": """
class current_platform:
    get_device_name = lambda: "Ascend910B2"
""",
    OLDER_RUNNER: """
class GPUModelRunner:
    def _may_reorder_batch(self, scheduler_output): ...
""",
    NEWER_RUNNER: """
def sort_batch_req_ids(tokens, *rest):
    return sorted(tokens, key=tokens.get)

class GPUModelRunner:
    decode_query_len = 1
    def update_requests(self, scheduler_output): ...
    def gather_batch_req_state(self, scheduler_output, dummy_run): ...
""",
}
STACKED = [1500 if at % 6 else 24_000 for at in range(36)]
HEADS = {"q_heads": 28, "kv_heads": 4, "soc": "910B2"}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Installs the stand-ins, loads the plugin as vLLM does, and gives a runner."""
    for name, source in SOURCES.items():
        path = tmp_path.joinpath("site", *name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    (tmp_path / "site/vllm/__init__.py").touch()
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("TILEFWK_ORDER", "1")
    runners = []

    def started(vllm="0.35.0", ascend="0.35.0rc1", module=NEWER_RUNNER, **changes):
        install_metadata(tmp_path / "site", "vllm", vllm)
        install_metadata(tmp_path / "site", "vllm-ascend", ascend)
        monkeypatch.syspath_prepend(tmp_path / "site")
        entry_points(group="vllm.general_plugins")["tilefwk_order"].load()()
        runners.append(importlib.import_module(module).GPUModelRunner())
        runners[-1].vllm_config = config(**changes)
        return runners[-1]

    yield started
    for runner in runners:
        stop(runner)
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


def config(model=(), layers=(), graph_sizes=(), cache_dtype="auto", rank=1, **additional):
    sizes = ("pipeline_parallel", "decode_context_parallel", "prefill_context_parallel")
    return SimpleNamespace(
        model_config=model_config(**dict(model)),
        parallel_config=SimpleNamespace(
            rank=rank, tensor_parallel_size=2, **{f"{name}_size": 1 for name in sizes}
        ),
        compilation_config=SimpleNamespace(
            static_forward_context={at: SimpleNamespace(impl=x) for at, x in enumerate(layers)},
            cudagraph_mode=SimpleNamespace(name="FULL_DECODE_ONLY" if graph_sizes else "NONE"),
            cudagraph_capture_sizes=graph_sizes,
        ),
        cache_config=SimpleNamespace(cache_dtype=cache_dtype),
        speculative_config=None,
        additional_config=additional,
    )


def layer(name="AscendAttentionBackendImpl", **fields):
    return type(name, (), {"num_kv_heads": 4, "sliding_window": None} | fields)()


def stop(runner):
    ordering = getattr(runner, "_tilefwk_order", None)
    if counters := ordering and ordering._engine._counters:
        counters.opening.join()
        counters.add()
        if counters.cache:
            counters.cache.close()


def newer_step(runner, computed, tokens=None):
    """The requests in the order that the step runs them."""
    tokens = tokens or dict.fromkeys(computed, 1)
    runner.req_states = SimpleNamespace(
        req_id_to_index={name: slot for slot, name in enumerate(computed)},
        num_computed_tokens_np=np.array(list(computed.values())),
    )
    output = SimpleNamespace(num_scheduled_tokens=dict(tokens), scheduled_spec_decode_tokens={})
    runner.update_requests(output)
    runner.gather_batch_req_state(output, False)
    assert output.num_scheduled_tokens == tokens
    return sorted(output.num_scheduled_tokens, key=tokens.get)


def first_order(runner, kv_lens=STACKED):
    return newer_step(runner, {at: length - 1 for at, length in enumerate(kv_lens)})


@pytest.mark.parametrize(
    ("versions", "mode"),
    [(("0.27.1", "0.27.1rc1"), 3), (("0.27.1", "0.26.0rc2.dev9"), 3), (("0.35.0", "0.35.0rc1"), 0)],
)
def test_each_release_gets_its_own_mask_mode(start, versions, mode):
    orders = {
        m: tilefwk.order_requests(STACKED, **HEADS, sparse_mode=m, max_swaps=4) for m in (0, 3)
    }
    assert first_order(start(*versions, layers=[layer()])) == orders[mode] != orders[3 - mode]


def test_a_graphs_padding_counts_towards_the_path(start):
    order = first_order(start(graph_sizes=[16, 32]), STACKED[:20])
    padded = tilefwk.order_requests(STACKED[:20] + [0] * 12, **HEADS, sparse_mode=0, max_swaps=4)
    assert order == padded[:20]
    assert order != tilefwk.order_requests(STACKED[:20], **HEADS, sparse_mode=0, max_swaps=4)


def test_sizes_that_go_to_another_kernel_are_left_alone(start):
    runner = start(graph_sizes=[32, 36], pa_shape_list=[36])
    assert first_order(runner) == list(range(36))
    assert first_order(runner, STACKED[:32]) != list(range(32))


def test_it_is_off_unless_asked_for(start, monkeypatch, caplog):
    monkeypatch.delenv("TILEFWK_ORDER")
    runner = start()
    assert not hasattr(runner.gather_batch_req_state, "__wrapped__")
    assert first_order(runner) == list(range(36))
    assert not caplog.records


def test_loading_it_twice_wraps_once(start):
    runner = start()
    register()
    assert not hasattr(runner.gather_batch_req_state.__wrapped__, "__wrapped__")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"vllm": "0.31.0", "ascend": "0.31.0"}, "not vLLM 0.31.0"),
        ({"ascend": "0.30.0rc1"}, "vllm-ascend 0.30.0rc1"),
        ({"chip": "Ascend950PR_9579"}, "does not deal its work by position"),
        ({"chip": "Ascend310P3"}, "310"),
        ({"model": {"use_mla": True}}, "MLA"),
        ({"model": {"is_hybrid": True}}, "keep a state"),
        ({"model": {"get_head_size": lambda: 512}}, "heads of 512"),
        ({"model": {"get_head_size": None}}, "not callable"),
        ({"cache_dtype": "int8"}, "quantised"),
        ({"layers": [layer("AscendC8AttentionBackendImpl")]}, "another attention kernel"),
        ({"layers": [layer(sinks=1)]}, "sinks"),
        ({"layers": [layer(), layer(sliding_window=1024)]}, "windows"),
    ],
)
def test_what_it_does_not_know_gets_one_line_and_no_change(start, caplog, changes, reason):
    runner = start(**{name: value for name, value in changes.items() if name != "chip"})
    if "chip" in changes:
        platform = importlib.import_module("vllm.platforms").current_platform
        platform.get_device_name = lambda: changes["chip"]
    assert first_order(runner) == first_order(runner) == list(range(36))
    (line,) = caplog.messages
    assert reason in line


def test_an_error_in_a_later_step_gives_the_order_back(start, monkeypatch, caplog):
    runner = start()
    assert first_order(runner) != list(range(36))
    monkeypatch.setattr(engine, "reorder", lambda *_: 1 / 0)
    assert first_order(runner) == first_order(runner) == list(range(36))
    assert [each.levelno for each in caplog.records] == [logging.WARNING]


def test_an_unusable_store_changes_no_order(start, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").write_text("not a folder")
    monkeypatch.setenv("TILEFWK_HOME", str(tmp_path / "file"))
    runner = start(rank=0)
    expected = tilefwk.order_requests(STACKED, **HEADS, sparse_mode=0, max_swaps=4)
    assert first_order(runner) == expected
    stop(runner)
    assert "cannot count" in caplog.text


def test_the_newer_runner_remembers_its_seats_and_counts(start):
    runner, traffic, busiest = start("0.27.1", "0.27.1", rank=0), Traffic(0, 32), np.zeros(2)
    other_rank = type(runner)()
    other_rank.vllm_config = config()
    for _, _, tokens in traffic.steps(400):
        computed = {name: each.computed for name, each in traffic.running.items()}
        order = newer_step(runner, computed, tokens)
        assert newer_step(other_rank, computed, tokens) == order
        busiest += [traffic.busiest_seat(each) for each in (order, sorted(tokens, key=tokens.get))]
    assert busiest[0] < 0.85 * busiest[1]
    stop(runner)
    counters = read_counters(Database())
    assert counters["order_steps"] == 400
    assert 0 < counters["order_swaps"] < 200  # most of them while the batch fills
    assert counters["order_saved_us"] > 400 * 28 * 10


def test_the_older_runner_swaps_decodes_alone_and_mends_their_allowed_tokens(start):
    runner, names = start("0.27.1", "0.27.1", OLDER_RUNNER), list(range(36))
    computed, allowed = np.array(STACKED) - 1, np.eye(36, dtype=bool)
    prompts = np.where(np.arange(36) == 30, 24_000, 100)  # the last token of a long prompt

    def swap_states(one, other):
        for values in (names, computed, prompts, allowed):  # rows through views, as vLLM does it
            values[one], values[other] = values[other], values[one]

    runner.input_batch = SimpleNamespace(
        req_ids=names,
        num_reqs=36,
        num_computed_tokens_cpu=computed,
        num_prompt_tokens=prompts,
        allowed_token_ids_mask_cpu_tensor=allowed,
        swap_states=swap_states,
    )
    for _ in range(5):
        runner._may_reorder_batch(SimpleNamespace(num_scheduled_tokens=dict.fromkeys(names, 1)))
    assert sorted(names.index(long) % 6 for long in range(0, 36, 6)) == list(range(6))
    assert names[30] == 30
    assert allowed.argmax(axis=1).tolist() == names
