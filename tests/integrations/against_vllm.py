"""The plugin in real servers on the CPU. `make test-vllm` runs this file, and CI its short test."""

import json
import random
import time
from contextlib import contextmanager
from functools import cache
from statistics import fmean

import numpy as np
import pytest

from support import cli
from support.vllm_engine import install_metadata
from support.vllm_server import INTERPRETED, Server, environment, requests, tiny_model
from tilefwk.integrations.vllm.trial import share_saved
from tilefwk.storage.database import Database
from tilefwk.storage.recordings import Period, read_periods, read_servers

LOAD = requests(48)
FLAGS = "--no-enable-prefix-caching", "--served-model-name", "tiny"
RANKS = {"one": (), "tensor": ("-tp", "2"), "pipeline": ("-pp", "2"), "data": ("-dp", "2")}


@pytest.fixture(scope="module")
def plain_answers(tmp_path_factory):
    @cache
    def answers(model="llama", release="0.23.0"):
        log = tmp_path_factory.mktemp("plain") / "log"
        with Server(tiny_model(model), log, *FLAGS, release=release) as server:
            found = server.replay(LOAD), restricted_answers(server)
        assert "tilefwk " not in log.read_text()
        assert len(set(map(tuple, found[0]))) == len(LOAD)
        return found

    return answers


def restricted_answers(server):
    """Each request may use only some tokens, and all are running when the swaps begin."""
    allowed = [list(range(2 + 30 * at, 32 + 30 * at)) for at in range(8)]
    load = [
        (prompt[:8], 24, {"allowed_token_ids": ids})
        for (prompt, _), ids in zip(LOAD, allowed, strict=False)
    ]
    return server.replay(load, clients=8)


@contextmanager
def probed(folder, mode, *flags, model="llama", release="0.23.0", **variables):
    """A server with the plugin, beside what passes for vllm-ascend."""
    install_metadata(folder, "vllm-ascend", release)
    (folder / "mode").write_text(mode)
    own = {"STAND_IN_PROBES": str(folder), "TILEFWK_ORDER": "1", "TILEFWK_RECORD": "1"}
    own["PYTHONPATH"] = f"{environment(release, **variables)['PYTHONPATH']}:{folder}"
    model, log = tiny_model(model), folder / "log"
    with Server(model, log, *FLAGS, *flags, release=release, **own | variables) as server:
        yield server
        if (folder / "steps.jsonl").exists():
            await_recording("steps", len((folder / "steps.jsonl").read_text().splitlines()))


def await_recording(figure, least):
    """vLLM kills its engine when it stops, so the background must have written by then."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with Database(read_only=True) as database:
            keys = [each.key for each in read_servers(database)]
            periods = [each for key in keys for each in read_periods(database, key).values()]
        if getattr(Period.of(periods).totals(), figure) >= least:
            return
        time.sleep(0.2)


def steps_in(folder, mode):
    steps = map(json.loads, (folder / "steps.jsonl").read_text().splitlines())
    return [step for step in steps if step["mode"] == mode]


def assert_swaps_were_forced(folder):
    steps = steps_in(folder, "shuffle")
    assert all(step["is_obeyed"] for step in steps)
    assert sum(not step["is_stock"] for step in steps) > len(steps) / 2


def explained():
    return json.loads(cli.run("explain", "server:tiny", "--json").stdout)


def test_short_two_ranks_follow_forced_swaps_and_are_recorded(tmp_path, plain_answers):
    answers, restricted = plain_answers()
    with probed(tmp_path, "silent", *RANKS["tensor"]) as server:
        assert server.replay(LOAD) == answers
        (tmp_path / "mode").write_text("shuffle")
        assert server.replay(LOAD) == answers
        assert restricted_answers(server) == restricted
    assert all(step["is_stock"] for step in steps_in(tmp_path, "silent"))  # the engine's mirror
    assert_swaps_were_forced(tmp_path)
    report = explained()
    assert (report["server"]["release"], report["server"]["tensor_parallel"]) == ("0.23", 2)
    steps = steps_in(tmp_path, "silent") + steps_in(tmp_path, "shuffle")
    assert report["recording"]["steps"] == len(steps)
    tokens = 2 * sum(len(prompt) + output - 1 for prompt, output in LOAD) + 8 * (8 + 24 - 1)
    assert report["recording"]["tokens"] == tokens


@pytest.mark.parametrize(
    ("release", "ranks"),
    [("0.23.0", "pipeline"), ("0.23.0", "data"), ("0.35.0", "tensor"), ("0.35.0", "pipeline")],
)
def test_forced_swaps_change_no_answer(tmp_path, plain_answers, release, ranks):
    answers, _ = plain_answers(release=release)
    with probed(tmp_path, "shuffle", *RANKS[ranks], release=release) as server:
        assert server.replay(LOAD) == answers
    assert_swaps_were_forced(tmp_path)
    assert explained()["server"]["data_parallel"] == 1 + (ranks == "data")


def test_forced_swaps_change_no_answer_of_a_hybrid(tmp_path, plain_answers):
    answers, _ = plain_answers("hybrid")
    with probed(tmp_path, "shuffle", model="hybrid") as server:
        assert server.replay(LOAD) == answers
    assert_swaps_were_forced(tmp_path)
    assert explained()["recording"]["steps"] == len(steps_in(tmp_path, "shuffle"))


def test_forced_swaps_change_no_answer_with_drafts(tmp_path, plain_answers):
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    answers, _ = plain_answers()
    flags = "--speculative-config", json.dumps(drafts | {"prompt_lookup_max": 2})
    with probed(tmp_path, "shuffle", *flags, **INTERPRETED) as server:
        assert server.replay(LOAD) == answers
    assert_swaps_were_forced(tmp_path)
    recording = explained()["recording"]
    assert 0 < recording["accepted_drafts"] < recording["drafts"]


def test_one_rank_without_the_plugin_keeps_the_order_off(tmp_path, plain_answers):
    """This server also spawns its processes, as users' do."""
    answers, _ = plain_answers()
    variables = {"STAND_IN_RANK_WITHOUT_PLUGIN": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with probed(tmp_path, "shuffle", *RANKS["tensor"], **variables) as server:
        assert server.replay(LOAD) == answers
    assert server.log.read_text().count("rank 1 cannot follow an order") == 1
    assert explained()["recording"]["steps"] > 0


def test_these_tests_would_notice_ranks_that_differ(tmp_path, plain_answers):
    answers, _ = plain_answers()
    variables = {"STAND_IN_RANK_THAT_IGNORES_ORDERS": "1"}
    with probed(tmp_path, "shuffle", *RANKS["tensor"], **variables) as server:
        pairs = zip(server.replay(LOAD), answers, strict=True)
        assert sum(ours == plain for ours, plain in pairs) < len(LOAD) / 2


def test_recording_needs_no_vllm_ascend_and_changes_no_answer(tmp_path, plain_answers):
    tokens = sum(len(prompt) + output - 1 for prompt, output in LOAD)
    answers, _ = plain_answers()
    with Server(tiny_model(), tmp_path / "log", *FLAGS, TILEFWK_RECORD="1") as server:
        assert server.replay(LOAD) == answers
        await_recording("tokens", tokens)
    assert explained()["recording"]["tokens"] == tokens


@pytest.mark.parametrize("clients", [16, 256])
def test_host_time_of_a_step(tmp_path, clients):
    """Prints the figures of the manual, in CPU time of the engine's thread."""
    with probed(tmp_path, "order", "--kv-cache-memory-bytes", str(2**29)) as server:
        server.replay(requests(4 * clients + 64, (100, 400)), clients)
    steps = [step for step in steps_in(tmp_path, "order") if step["requests"] > clients * 0.9]
    ordering, recording = (fmean(s[name] for s in steps) for name in ("schedule_us", "result_us"))
    print(
        f"\n{len(steps)} steps of {clients}: {ordering:.0f} us to order, {recording:.0f} to record"
    )
    assert all(step["is_obeyed"] for step in steps)
    assert len(steps) > 300


def run_trial(folder, pairs, **variables):
    """Gives the verdict, and the steps that counted."""
    variables |= {"TILEFWK_ORDER": "auto", "STAND_IN_PAIRS": str(pairs)}
    with probed(folder, "order", **variables) as server:
        server.replay(requests(int(4.6 * pairs), (60, 200)))
    rows = dict.fromkeys(
        tuple(r) for step in steps_in(folder, "order") for r in step.get("row", ())
    )
    verdict = explained()["recording"]["trial"]
    print("\n", verdict)
    return verdict, np.array(list(rows), float)


def test_a_planted_gain_is_found_and_outlasts_a_restart(tmp_path):
    """The pretended device takes 120 ms and 35 modelled calls, so the order gains 3.0%."""
    verdict, _ = run_trial(tmp_path, 60, STAND_IN_PLANT="35", STAND_IN_REST_MS="120")
    assert verdict["is_confirmed"]
    assert verdict["gain"] == pytest.approx(1.03, abs=0.015)
    (again := tmp_path / "again").mkdir()
    with probed(again, "order", TILEFWK_ORDER="auto") as server:
        before = explained()["recording"]["steps"]
        server.replay(LOAD)
        await_recording("steps", before + 1)  # with its first write, it has read the verdict
        (again / "mode").write_text("shuffle")
        server.replay(LOAD)
    assert_swaps_were_forced(again)
    assert "tries the order" not in server.log.read_text()


def test_no_effect_gives_few_false_winners(tmp_path):
    """New coins are drawn on the log of a server whose time no order changes."""
    _, rows = run_trial(tmp_path, 60)
    rows[:, 3] = 0  # the time of choosing would only hide false winners
    draw, pair, winners = random.Random(0), rows[:, 0].astype(int), 0
    for _ in range(2000):
        coins = np.array([draw.getrandbits(1) for _ in range(pair.max() + 1)])
        rows[:, 1] = rows[:, 1] != coins[pair]
        share, margin, _ = share_saved(rows)
        winners += share > margin
    print(f"false winners: {winners / 2000:.1%}")
    assert winners <= 0.05 * 2000
