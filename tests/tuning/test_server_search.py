"""Which settings `tune-server` tries and picks, with a formula in the place of each start."""

import asyncio
import math
import random

import pytest

import tilefwk
from support.scripts import EXPERTS, QWEN, write_script, write_traffic
from tilefwk.base.significance import beats_in_few
from tilefwk.tuning.device.runner import Reading, RunFailedError
from tilefwk.tuning.server.guard import RequireKey
from tilefwk.tuning.server.runner import ServerRunner
from tilefwk.tuning.server.tune import prepare

TRAFFIC = [(500 + at, 100) for at in range(40)]
SMALL = QWEN | {"num_hidden_layers": 2}


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Gives the result, and the resolved server of each start."""

    def run(flags, speed, traffic=TRAFFIC, clients=32, scatter=0.01, **options):
        started, noise = [], random.Random(0)

        def measure(runner, run):
            changes = runner._space.changes(run.tiling)
            started.append(server := runner._space.script.resolve(changes).server)
            if not (tokens_a_second := speed(server)):
                raise RunFailedError("failed to start")
            time_us = 1e6 / tokens_a_second * noise.gauss(1, scatter)
            batch = min(server.max_num_seqs, clients)
            figures = {"tpot_ms": batch * time_us / 1e3, "ttft_ms": 9, "seconds": 1, "cut_short": 0}
            return Reading(time_us, True, figures)

        monkeypatch.setattr(ServerRunner, "_measure", measure)
        path, log = write_script(tmp_path, flags, SMALL), write_traffic(tmp_path, traffic)
        options = {"direct": True, "traffic": log, "clients": clients} | options
        return tilefwk.tune_server(path, "910B3", **options), started

    return run


def usual(server):
    batch = min(server.max_num_seqs, 32)
    has_graph = server.largest_captured_batch >= batch
    return not server.switches["xlite"] and 100 * math.sqrt(batch) * (1 + has_graph)


def test_findings_go_first_no_server_starts_twice_and_idle_changes_stay_out(tune):
    result, started = tune("-tp 2 --enforce-eager --max-num-seqs 12", usual)
    assert started[1].graph_mode != "NONE"
    assert result.is_confirmed and result.gain == pytest.approx(2 * math.sqrt(32 / 12), rel=0.05)
    assert result.starts == len(started) <= 16
    screened = started[: len(result.trials)]
    assert all(screened.count(each) == 1 for each in screened)
    assert sum(bool(each.switches["xlite"]) for each in started) <= 2
    assert not {"tensor-parallel-size", "max-num-batched-tokens"} & result.settings.keys()
    assert result.settings["max-num-seqs"] == 32


@pytest.mark.parametrize("luck", [1.04, 1.08])
def test_a_change_that_was_only_lucky_stays_out_of_the_written_script(tune, luck):
    seen = []

    def speed(server):
        seen.append(server)
        is_lucky = server.switches["weight_nz_mode"] == 2 and seen.count(server) == 1
        return server.max_num_seqs * (luck if is_lucky else 1)

    vary = ["max-num-seqs=16", "additional-config.weight_nz_mode=2"]
    result, _ = tune("--max-num-seqs 8", speed, vary=vary)
    assert result.settings == {"max-num-seqs": 16} and "weight_nz" not in result.script
    assert result.gain == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("worth", [1, 1.03])
def test_on_a_quiet_machine_a_safe_bet_stays_only_if_it_gains(tune, worth):
    def speed(server):
        return server.max_num_seqs * (worth if server.switches["weight_nz_mode"] == 2 else 1)

    result, _ = tune("--max-num-seqs 2", speed, clients=8, scatter=0.002)
    assert result.is_confirmed and ("weight_nz_mode" in result.script) == (worth > 1)


def test_a_small_change_that_earns_its_place_stays_in(tune):
    def speed(server):
        return server.max_num_seqs * (1.06 if server.switches["weight_nz_mode"] == 2 else 1)

    vary = ["max-num-seqs=16", "additional-config.weight_nz_mode=2"]
    assert len(tune("--max-num-seqs 8", speed, vary=vary)[0].settings) == 2


def test_a_large_gain_takes_two_pairs_and_leaves_the_rest_to_the_search(tune):
    result, started = tune("-tp 2 --enforce-eager --max-num-seqs 12", usual, starts=12)
    assert result.is_confirmed and (len(result.trials), len(started)) == (8, 12)


def test_a_large_worth_is_told_beside_small_changes_that_came_with_it(tune):
    result, _ = tune("-tp 2 --max-num-seqs 2", usual)
    assert result.worth["max-num-seqs"] == pytest.approx(4, rel=0.1)


def test_the_worth_of_each_setting_is_told_apart(tune):
    def speed(server):
        return server.max_num_seqs * (1.3 if server.switches["weight_nz_mode"] == 2 else 1)

    vary = ["max-num-seqs=16", "additional-config.weight_nz_mode=2"]
    result, _ = tune("--max-num-seqs 8", speed, vary=vary)
    assert result.worth == pytest.approx(
        {"max-num-seqs": 2, "additional-config.weight_nz_mode": 1.3}, rel=0.04
    )


def test_limits_pick_among_stored_runs_even_at_a_loss(tune):
    vary = {"vary": ["max-num-seqs=4,16,32"]}  # a token takes 10, 20 and 28 ms; 14 at 8
    free, _ = tune("--max-num-seqs 8", usual, **vary)
    limited, started = tune("--max-num-seqs 8", usual, max_tpot=22, **vary)
    assert (free.settings, limited.settings) == ({"max-num-seqs": 32}, {"max-num-seqs": 16})
    assert {each.max_num_seqs for each in started} == {8, 16}  # only its confirmation
    tight, _ = tune("--max-num-seqs 8", usual, max_tpot=12, **vary)
    assert tight.settings == {"max-num-seqs": 4} and tight.gain < 1 and tight.is_within_limits
    assert not tight.is_confirmed and "breaks a limit" in tight.notes[0]
    hopeless, _ = tune("--max-num-seqs 8", usual, max_ttft=1, **vary)
    assert not (hopeless.settings or hopeless.is_within_limits)


@pytest.mark.parametrize("change", [{"release": "0.35"}, {"traffic": TRAFFIC[::2]}])
def test_a_new_release_or_new_traffic_is_measured_anew_from_the_last_winner(tune, change):
    def speed(server):
        return 100 * (1 + (server.max_num_batched_tokens == 1024))

    first, _ = tune("--max-num-seqs 32", speed)
    second, started = tune("--max-num-seqs 32", speed, **change)
    assert first.settings["max-num-batched-tokens"] == started[1].max_num_batched_tokens == 1024
    assert second.is_confirmed and 0 < second.starts < first.starts


def test_a_tune_that_resumes_on_other_cards_has_all_its_starts(tune, monkeypatch):
    monkeypatch.setattr("tilefwk.tuning.server.tune.device_name", lambda: "910B3")
    monkeypatch.setattr("tilefwk.tuning.server.machine._users", dict)
    seen = []

    def interrupted(server):
        seen.append(server)
        if len(seen) > 10:
            raise KeyboardInterrupt
        return 3 * usual(server)

    with pytest.raises(KeyboardInterrupt):
        tune("-tp 2 --max-num-seqs 2", interrupted)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2,3")
    result, _ = tune("-tp 2 --max-num-seqs 2", usual)
    assert result.gain == pytest.approx(4, rel=0.05)
    assert max(each["tokens_per_second"] or 0 for each in result.trials) < 1.05 * 200 * 32**0.5


def test_without_direct_it_is_a_flow(tune):
    result, _ = tune("--max-num-seqs 8", usual, vary=["max-num-seqs=32"], direct=False)
    assert result.settings == {"max-num-seqs": 32}


def prepared(folder, flags, config=SMALL, soc="910B3", **options):
    options |= {"traffic": write_traffic(folder, TRAFFIC), "clients": 32}
    return prepare(write_script(folder, flags, config), soc, None, options)


def test_the_default_space_follows_the_model_the_chip_and_the_release(tmp_path):
    def settings(*arguments, **options):
        return {
            name.rpartition("config.")[2]
            for name in prepared(tmp_path, *arguments, **options).op.choices
        }

    alone = {"cudagraph_mode", "max-num-batched-tokens", "weight_nz_mode", "xlite_graph_config"}
    assert settings("--max-num-seqs 32 --max-model-len 900") - {"cudagraph-capture-sizes"} == alone
    spread = "-tp 2 -dp 2 -ep", EXPERTS
    assert "enable_fused_mc2" in settings(*spread, "910_9382") - settings(*spread)
    assert {"enable_fused_mc2", "enable_balance_scheduling"} < settings(*spread, release="0.35")
    drafts = settings("""-tp 4 -sc '{"method": "eagle3", "num_speculative_tokens": 8}'""")
    assert "num_speculative_tokens" in drafts and "xlite_graph_config" not in drafts


def test_vary_takes_variables_keys_lists_switches_and_removals(tmp_path):
    vary = ["A_B=x y", "cc.cudagraph_capture_sizes=[1,8],[1, 32]", "enforce-eager=False", "seed="]
    space = prepared(tmp_path, "--enforce-eager --seed 3", vary=vary).space
    changed = space.script.command.changed(space.changes((1, 2, 1, 1)))
    assert changed.variable("A_B") == "x y" and not changed.switch("enforce-eager")
    assert changed.mapping("compilation-config") == {"cudagraph_capture_sizes": [1, 32]}
    assert not changed.all_of("seed")
    assert space.same_as((0, 2, 0, 0)) == (0, 0, 0, 0)  # an eager server captures nothing


def test_few_dear_runs_seldom_show_a_gain_that_is_not_there():
    draw = random.Random(0).lognormvariate

    def wins(gain):
        ours, theirs = ([draw(mean, 0.03) for _ in range(3)] for mean in (-gain, 0))
        return beats_in_few(ours[:2], theirs[:2]) or beats_in_few(ours, theirs)

    assert sum(wins(0) for _ in range(3000)) < 45
    assert sum(wins(0.15) for _ in range(200)) > 180
    assert beats_in_few([100, 108], [140, 155]) and not beats_in_few([100, 120], [140, 155])


def test_the_guard_asks_every_path_for_the_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    events = []

    async def note(event, *_):
        events.append(event.get("status") or event["type"])

    for kind, key in (("http", b"Bearer secret"), ("http", b"Bearer s"), ("websocket", b"")):
        scope = {"type": kind, "path": "/invocations", "headers": [(b"authorization", key)]}
        asyncio.run(RequireKey(note)(scope, None, note))
    assert events == ["http", 401, "http.response.body", "websocket.close"]
