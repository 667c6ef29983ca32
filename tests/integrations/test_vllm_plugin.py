"""The plugin's own logic, in a small engine. `against_vllm.py` has the real one."""

import logging
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.metadata import entry_points
from statistics import fmean
from types import SimpleNamespace as Fields

import pytest

from support.formats import FIXTURES, restore_store
from support.vllm_engine import NewerRunner, OlderRunner, busiest_seat, config, record, start
from tilefwk.integrations.vllm import engine, ranks, recorder, register, trial, writer
from tilefwk.kinds.attention.order import stream
from tilefwk.kinds.attention.order.reach import ServedAttention
from tilefwk.storage import recordings
from tilefwk.storage.database import Database
from tilefwk.storage.usage import read_counters

NEWEST = {"versions": ("0.35.0", "0.35.0rc1"), "runners": (NewerRunner,) * 2}
DRAFTS = Fields(num_speculative_tokens=2, method="mtp")


@pytest.fixture
def serve(monkeypatch, caplog):
    """Starts engines, and stops their background threads at the end."""
    caplog.set_level(logging.INFO, "vllm.tilefwk")
    cores = []

    def started(*arguments, **options):
        cores.append(start(monkeypatch, *arguments, **options))
        return cores[-1]

    yield started
    for core in cores:
        core.wait_for_the_store()


def stored_steps():
    with Database() as database:
        (server,) = recordings.read_servers(database)
        return server, recordings.Period.of(recordings.read_periods(database, server.key).values())


def test_vllm_finds_the_plugin_and_it_imports_nothing_heavy():
    assert entry_points(group="vllm.general_plugins")["tilefwk_order"].load() is register
    code = "from tilefwk.integrations.vllm import *; register(); print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("value", ["", "0", "sometimes"])
def test_it_is_off_unless_asked(serve, caplog, value):
    core = serve(TILEFWK_ORDER=value)
    core.run(2)
    assert not hasattr(core, "_tilefwk")
    assert ("set it to 1 or auto" in caplog.text) == (value == "sometimes")


@pytest.mark.parametrize("runner", [OlderRunner, NewerRunner])
def test_all_ranks_get_one_better_order_for_few_swaps(serve, runner):
    plain = serve(runners=[runner]).run(1000)
    core = serve(runners=[runner] * 2, TILEFWK_ORDER="1")
    ordered = core.run(1000)
    assert list(map(sorted, ordered)) == list(map(sorted, plain))
    assert sum(map(busiest_seat, ordered[200:])) < 0.8 * sum(map(busiest_seat, plain[200:]))
    core.wait_for_the_store()
    counters = read_counters(Database())
    assert counters["order_steps"] == 1000
    assert 0 < counters["order_swaps"] < min(200, 0.3 * counters["order_steps"])
    assert counters["order_saved_us"] > 1000 * 28 * 10
    assert getattr(core.workers[0].model_runner, "swaps", 0) < 200
    assert not recordings.read_servers(Database())


def test_most_steps_need_no_search(serve, monkeypatch):
    searches, reorder = [], stream.reorder
    monkeypatch.setattr(stream, "reorder", lambda *a: searches.append(a[-1]) or reorder(*a))
    serve(TILEFWK_ORDER="1").run(600, clients=200, median_prompt=300)
    assert 30 < searches.count(stream.MOST_SWAPS) <= 64


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"versions": ("0.33.0", "0.33.0")}, "and not 0.33"),
        ({}, {"versions": ("0.23.0",)}, "vllm-ascend is not installed"),
        ({}, {"versions": ("0.30.0", "0.23.0")}, "is not the one for vLLM 0.30"),
        ({}, {"chip": "Ascend950PR"}, "does not deal its work by position"),
        ({}, {"chip": "NVIDIA H100"}, "NVIDIA H100"),
        ({"model_config": {"use_mla": True}}, {}, "MLA"),
        ({"model_config": {"dtype": "torch.float32"}}, {}, "float32 heads"),
        ({"model_config": {"runner_type": "pooling"}}, {}, "pooling"),
        ({"cache_config": {"cache_dtype": "int8"}}, {}, "quantised KV"),
        ({"parallel_config": {"decode_context_parallel_size": 2}}, {}, "context parallelism"),
        ({"parallel_config": {"tensor_parallel_size": 2}}, {}, "an engine of its own"),
        ({"parallel_config": {"pipeline_parallel_size": 2}}, {}, "an engine of its own"),
        ({"additional_config": {"xlite_graph_config": {"enabled": True}}}, {}, "xlite"),
        ({"additional_config": {"hamming_sparse": {"enabled": True}}}, {}, "another attention"),
        (
            {"model_config": {"is_hybrid": True}, "speculative_config": DRAFTS},
            {"versions": ("0.27.1", "0.27.1rc1")},
            "linear layers, drafts and async",
        ),
        ({"parallel_config": {"data_parallel_size": 2}, "mode": "FULL"}, NEWEST, "another rank's"),
    ],
)
def test_a_server_that_no_order_reaches_says_why_and_is_recorded(
    serve, caplog, changes, options, reason
):
    core = serve(config(**changes), TILEFWK_ORDER="auto", **options)
    assert core.run(80) == serve(config(**changes), **options).run(80)
    (warning,) = (each.message for each in caplog.records if each.levelname == "WARNING")
    assert warning.startswith("tilefwk leaves the order of requests alone")
    assert reason in warning
    core.wait_for_the_store()
    assert stored_steps()[1].totals().steps == 80


@pytest.mark.parametrize("release", ["0.23", "0.28", "0.30", "0.35"])
def test_an_order_reaches_a_hybrid_with_drafts_and_data_parallel_graphs(release):
    more = {"is_hybrid": True, "draft_tokens": 2, "data_parallel": 2, "graph_mode": "FULL"}
    assert not ServedAttention("910B2", release, 16, 2, 256, **more).why_unordered()


def test_a_size_that_runs_paged_attention_is_not_ordered():
    graphs = {"graph_mode": "FULL_DECODE_ONLY", "capture_sizes": (16, 40, 48)}
    served = ServedAttention(
        "910B2", "0.23", 28, 4, 128, **graphs, additional_config={"pa_shape_list": [40]}
    )
    for count, is_ordered in ((36, False), (42, True)):
        step = {at: stream.Scheduled(1, 1500 if at % 6 else 24_000, True) for at in range(count)}
        (order,) = stream.served_orders(served, [step])
        assert (order != list(step)) == is_ordered


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ({"error": "ModuleNotFoundError"}, "rank 1 cannot follow"),
        ({"version": "0.1"}, "rank 1 has the version 0.1"),
        ({"is_batch_invariant": True}, "rank 1 has the is_batch_invariant"),
        (
            {"layers": [{"kernel": "Other", "window": None, "has_sinks": False}]},
            "another attention",
        ),
    ],
)
def test_one_rank_that_disagrees_keeps_the_order_off(serve, caplog, reply, reason):
    core = serve(runners=[OlderRunner] * 2, TILEFWK_ORDER="1")
    core.collective_rpc = lambda enrol: [enrol(core.workers[0]), enrol(core.workers[1]) | reply]
    assert core.run(100) == serve().run(100)
    assert reason in caplog.text


@pytest.mark.parametrize("runner", [OlderRunner, NewerRunner])
@pytest.mark.parametrize(
    "broken", [(stream, "reorder"), (writer.Writer, "note_saving"), (recorder.RecordedStep, "of")]
)
def test_an_error_of_ours_stops_no_step_and_parts_no_ranks(
    serve, monkeypatch, caplog, runner, broken
):
    core = serve(runners=[runner] * 2, TILEFWK_ORDER="1", TILEFWK_RECORD="1")
    core.run(100)
    with monkeypatch.context() as patch:
        patch.setattr(*broken, lambda *_: 1 / 0)
        assert len(core.run(400)) == 400
    assert caplog.text.count("neither records nor orders: ZeroDivisionError") == 1


def test_a_rank_that_cannot_swap_ends_its_process(serve, monkeypatch):
    monkeypatch.setattr(ranks.os, "_exit", sys.exit)
    monkeypatch.setattr(OlderRunner, "swap_states", lambda *_: 1 / 0)
    with pytest.raises(SystemExit):
        serve(TILEFWK_ORDER="1").run(200)


def test_an_engine_that_we_cannot_read_gets_one_line(serve, caplog):
    core = serve(TILEFWK_RECORD="1")
    del core.vllm_config.scheduler_config
    core.run(5)
    (line,) = caplog.messages
    assert "neither records nor orders" in line


def test_a_recording_holds_every_step_and_changes_none(serve, monkeypatch, database_url):
    graphs = config(mode="FULL_DECODE_ONLY", sizes=(8, 16, 24))
    core = record(monkeypatch, 1500, graphs, step_us=lambda kv_lens: 500 * len(kv_lens))
    assert core.ran == serve().run(1500)
    server, whole = stored_steps()
    total = whole.totals()
    assert (total.steps, total.tokens, total.keys) == (1500, core.tokens, sum(map(sum, core.ran)))
    assert total.median_us == pytest.approx(16_000, rel=0.02)
    assert {name.graph_mode for name in whole.classes} == {"NONE"}
    with Database() as database:
        decodes, requests = (
            recordings.read_samples(database, server.key, kind) for kind in ("decodes", "requests")
        )
    assert len(decodes) == 96
    assert all(kv_lens in core.ran for _, kv_lens, _ in decodes)
    assert fmean(core.ran.index(kv_lens) for _, kv_lens, _ in decodes) == pytest.approx(
        780, abs=200
    )
    assert len(requests) == len(core.lengths) - len(core.scheduler.requests)
    assert set(map(tuple, requests)) <= set(core.lengths)


def test_rows_and_memory_are_bounded_over_years(monkeypatch):
    core = record(monkeypatch, 50)
    own, clock = core._tilefwk._recorder, Fields(now=recorder.time.time())
    monkeypatch.setattr(recordings, "time", Fields(time=lambda: clock.now))
    monkeypatch.setattr(recordings, "MOST_PERIODS", 40)
    for number in range(300):
        clock.now += 50_000
        own._steps.append(recorder.RecordedStep(clock.now, 1e4, False, "NONE", *[8] * 5, 0, 0))
        own._drawn.append(recordings.Sample("decodes", random.random(), clock.now, [[1], [9], []]))
        own.gather()
        assert len(own._periods) <= 41
        assert len(own._samples) <= 96
        if number > 200 and number % 10 == 0:
            core._tilefwk.writer._take_turn(Database(), is_last=True)
    assert len(recordings.read_periods(Database(), own.server.key)) == 40
    assert len(recordings.read_samples(Database(), own.server.key, "decodes")) == 96


def test_a_locked_store_delays_the_recording_and_loses_nothing(serve, home, monkeypatch, caplog):
    monkeypatch.setattr(writer, "SHORT_WAIT_SECONDS", 0.01)
    core = record(monkeypatch, 10)
    (path,) = home.glob("*.db")
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        for _ in range(2):
            core.run(20)
            core._tilefwk.writer._take_turn(Database(), is_last=True)
    assert caplog.text.count("keeps this server's recording in memory") == 1
    core._tilefwk.writer._take_turn(Database(), is_last=True)
    assert stored_steps()[1].totals().steps == 50


@pytest.mark.parametrize("state", ["older", "no database"])
def test_a_store_that_cannot_be_written_stops_no_step_and_stays_as_it_is(
    serve, monkeypatch, tmp_path, caplog, state
):
    monkeypatch.setenv("TILEFWK_DB", url := f"sqlite:///{tmp_path}/old.db")
    if state == "older":
        restore_store(FIXTURES / "format-0002", url)
    else:
        (tmp_path / "old.db").write_text("not a database " * 100)
    before = (tmp_path / "old.db").read_bytes()
    core = record(monkeypatch, 50, TILEFWK_ORDER="auto")
    core.run(5)
    assert core._tilefwk._auto.trial
    assert (tmp_path / "old.db").read_bytes() == before
    assert ("cache upgrade" if state == "older" else "stores nothing") in caplog.text


def planted(share, seed=0):
    """A step of about 20 ms and 5% noise, in which a balanced order saves about that share."""
    draw = random.Random(seed)
    return lambda kv_lens: draw.gauss(1, 0.05) * 2e4 * (1 + share * busiest_seat(kv_lens) / 11_000)


def tried(serve, **options):
    """An engine under `auto` that has heard from the store."""
    core = serve(TILEFWK_ORDER="auto", **options)
    core.run(1)
    core.wait_for_the_store()
    return core


@pytest.fixture
def short_trials(monkeypatch):
    monkeypatch.setattr(trial, "PAIRS", 40)
    monkeypatch.setattr(trial, "_WINDOW_STEPS", 600)


def test_a_trials_other_arm_has_vllms_own_order(serve):
    core, arms, next_arm = tried(serve), [], trial.OrderTrial.next_arm
    core._tilefwk._auto.next_arm()
    own = core._tilefwk._auto.trial
    own.next_arm = lambda: arms.append(next_arm(own)) or arms[-1]
    pairs = list(zip(core.run(600), serve().run(601)[1:], arms, strict=True))
    assert all(ran == plain for ran, plain, arm in pairs if not arm.is_on)
    assert fmean(ran != plain for ran, plain, arm in pairs if arm.is_on) > 0.8
    assert fmean(arm.is_on for arm in arms) == pytest.approx(0.5, abs=0.03)


def test_a_confirmed_order_stays_until_the_traffic_changes(serve, short_trials, caplog):
    core = tried(serve, step_us=planted(0.03))
    core.run(1500)
    core._tilefwk.writer._take_turn(Database(), is_last=True)
    (verdict,) = stored_steps()[0].verdicts
    assert (verdict["is_confirmed"], verdict["timing"], verdict["pairs"]) == (True, "measured", 40)
    assert verdict["gain_range"][0] < verdict["gain"] < verdict["gain_range"][1] < 1.06
    caplog.clear()
    again = tried(serve, step_us=planted(0.03))
    assert again.run(1300) != serve().run(1301)[1:]
    assert "The order is on" in caplog.text
    assert "tries the order" not in caplog.text
    again.run(1300, clients=8)
    assert "tries the order" in caplog.text
    caplog.clear()
    tried(serve, versions=("0.28.0", "0.28.0rc1")).run(1)
    assert "tries the order" in caplog.text


def test_an_order_that_does_not_pay_for_its_choosing_is_dropped(serve, short_trials, monkeypatch):
    core, line_up = (
        tried(serve, step_us=planted(0.03), runners=[NewerRunner]),
        stream.OrderStream.line_up,
    )

    def slowly(*arguments):
        core.now += 0.002
        return line_up(*arguments)

    monkeypatch.setattr(stream.OrderStream, "line_up", slowly)
    core.run(1500)
    (verdict,) = core._tilefwk._auto.reached
    assert verdict.gain_range[1] < 1
    assert core.run(50) == serve(runners=[NewerRunner]).run(1551)[1501:]


def test_steps_that_drift_give_few_false_winners(monkeypatch):
    monkeypatch.setattr(trial, "PAIRS", 12)
    draw, winners = random.Random(0), 0
    for _ in range(600):
        own, verdict, drift = trial.OrderTrial(), None, 0.0
        own._seed = draw.getrandbits(64)
        while not verdict:
            drift = 0.95 * drift + draw.gauss(0, 500)
            step = recorder.RecordedStep(0, 2e4 + drift, False, "NONE", *[16] * 5, 0, 0)
            verdict = own.note_step(step, own.next_arm(), 0)
        winners += verdict.is_confirmed
    assert winners <= 0.05 * 600


def test_engines_that_step_together_share_their_coins():
    core = Fields(current_wave=3, step_counter=0)
    one, other = (trial.OrderTrial(engine._shared_clock(core)) for _ in range(2))
    for core.step_counter in range(640):
        arm = one.next_arm()
        assert core.step_counter % 3 or other.next_arm() == arm  # it has idle steps between
