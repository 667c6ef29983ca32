"""`server:NAME` as an input: what a recording gives each command, page and schedule."""

import json
import time
from random import Random
from types import SimpleNamespace as Fields

import pytest
from fastapi.testclient import TestClient

import tilefwk
from support import cli
from support.vllm_engine import MODEL, config, record, start
from tilefwk.dashboard.app import create_app
from tilefwk.integrations.vllm import recorder, settings, trial
from tilefwk.schedules.definitions import read_schedule
from tilefwk.schedules.jobs import run_schedule
from tilefwk.storage import recordings
from tilefwk.storage.database import Database
from tilefwk.storage.schedule_runs import drop_history
from tilefwk.storage.tables import server_samples, server_steps, servers
from tilefwk.workload.server.recorded import recorded_requests

GRID = (1, 2, 4, 8, 16, 24, 32)


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setitem(recordings.SAMPLE_SIZES, recordings.DECODES, 6)
    monkeypatch.setitem(recordings.SAMPLE_SIZES, recordings.PREFILLS, 2)


def graphs(sizes=GRID, sequences=32, name="Qwen/Qwen3-8B"):
    return config(name, "FULL_DECODE_ONLY", sizes, scheduler_config={"max_num_seqs": sequences})


def actions(report):
    return {each["action"].split(":")[0]: each for each in report["advice"]}


def test_its_ops_are_weighed_by_how_often_their_steps_ran(monkeypatch):
    core = record(monkeypatch, 600, graphs())
    core.run(300, clients=0)
    core._tilefwk.writer._take_turn(Database(), is_last=True)
    workload = tilefwk.load("server:")
    calls = [op for op in workload.ops if op.kind == "attention"]
    assert sum(op.count for op in calls) == 900 * MODEL["num_hidden_layers"]
    assert (workload.recording.steps, workload.recording.tokens) == (900, core.tokens)
    assert (workload.chip.name, workload.server.release) == ("Ascend910B2", "0.23")
    assert (workload.server.capture_sizes, workload.server.largest_captured_batch) == (GRID, 32)
    assert workload.server.kv_pool_tokens == 5000 * 128
    report = tilefwk.estimate(workload)
    assert 1.005 < report.stock_gain < 1.15
    assert any(
        "TILEFWK_ORDER=auto" in (each.command or "")
        for each in tilefwk.tune(workload, direct=True).advice
    )


def test_a_recording_promises_no_more_than_the_plugin_saves_on_short_answers(monkeypatch):
    monkeypatch.setitem(recordings.SAMPLE_SIZES, recordings.DECODES, 48)

    def decode_saving(order):
        monkeypatch.setattr(recorder, "random", Fields(Random=lambda: Random(0)))
        core = start(monkeypatch, graphs(name=f"m{order}"), TILEFWK_RECORD="1", TILEFWK_ORDER=order)
        core.run(1000, answer_tokens=(30, 70))
        core.wait_for_the_store()
        steps = tilefwk.estimate(tilefwk.load(f"server:m{order}")).steps
        return next(step.stock_gain for step in steps if "decode" in step.name) - 1

    promised, served = decode_saving(""), decode_saving("1")
    assert 0.5 * served < promised < 1.25 * served


def test_explain_names_the_missing_graph_and_the_wait_for_the_host(monkeypatch):
    def step_us(kv_lens):
        return 15_000 if len(kv_lens) <= 8 else 150_000

    core = record(monkeypatch, 200, graphs((1, 2, 4, 8), 12), clients=8, step_us=step_us)
    core.run(200, clients=12)
    core._tilefwk.writer._take_turn(Database(), is_last=True)
    report = cli.run_json("explain", "server:Qwen3-8B")
    rows = {row["most_requests"]: row for row in report["recording"]["by_size"]}
    assert rows[8]["median_us"] == pytest.approx(15_000, rel=0.02)
    assert 10_000 < rows[8]["device_us"] < rows[12]["device_us"] < 30_000
    assert (rows[8]["waits_for_host"], rows[12]["waits_for_host"]) == (False, True)
    missing, waiting, *_ = report["advice"]
    assert missing["topic"] == "settings"
    assert missing["command"] == "--cudagraph-capture-sizes 1 2 4 8 12"
    assert "batch of 12, no graph" in waiting["evidence"]
    assert "150" in cli.run("explain", "server:").stdout


def test_explain_names_the_padding(monkeypatch):
    record(monkeypatch, 200, graphs(), clients=17)
    padding = actions(cli.run_json("explain", "server:"))[
        "Capture the sizes that waste least on padding"
    ]
    assert "Padding adds 41.2%" in padding["evidence"]
    assert "17" in padding["command"].split()


def test_every_command_takes_it(monkeypatch, tmp_path):
    record(monkeypatch, 60, graphs(name="/models/small/"), clients=4)
    record(monkeypatch, 400, graphs(name="large"))
    assert tilefwk.load("server:").recording.name == "large"
    for name in ("/models/small/", "/models/small", "Small"):
        assert tilefwk.load(f"server:{name}").recording.steps == 60
    tuned = cli.run("tune", "server:small", "--direct", cwd=tmp_path)
    assert str(tmp_path) not in tuned.stdout
    assert cli.run_json("replay", "server:small", "--strict")["recording"]["steps"] == 60
    cli.run("report", "server:small", "-o", tmp_path / "report.html")
    assert "60 steps" in (tmp_path / "report.html").read_text()
    cli.run("import", "server:small", "-o", tmp_path / "small.yaml")
    assert cli.run_json("compare", "server:small", tmp_path / "small.yaml")[
        "change_percent"
    ] == pytest.approx(0, abs=0.01)
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    (script := tmp_path / "serve.sh").write_text(f"vllm serve {tmp_path}\n")
    with Database() as database:
        key = recordings.read_servers(database)[0].key
        requests = recordings.read_samples(database, key, recordings.REQUESTS)
    assert tilefwk.load(script, traffic="server:large").server.run.requests == len(requests) > 2


def test_a_wrong_name_or_chip_says_what_to_do(monkeypatch):
    with pytest.raises(tilefwk.InputError, match=r"no recorded server.*TILEFWK_RECORD=1"):
        tilefwk.load("server:")
    record(monkeypatch, 20, chip="NVIDIA H100", versions=("0.36.0",))
    with pytest.raises(tilefwk.InputError, match=r"server:Qwen/Qwen3-8.*Qwen/Qwen3-8B"):
        tilefwk.load("server:Qwen/Qwen3-8")
    with pytest.raises(tilefwk.InputError, match=r"NVIDIA H100.*--soc"):
        tilefwk.load("server:")
    with pytest.raises(tilefwk.InputError, match="finished no request"):
        recorded_requests("server:")
    report = tilefwk.estimate(tilefwk.load("server:", "910B3"))
    assert (report.server.why_unordered, report.stock_gain) == ("vllm-ascend is not installed", 1)


def test_a_model_that_cannot_be_simulated_still_shows_its_measured_steps(monkeypatch):
    unknown = Fields(to_json_string=lambda use_diff: '{"model_type": "new", "limit": Infinity}')
    record(monkeypatch, 20, config(model_config={"hf_config": unknown}))
    shown = cli.run("explain", "server:").stdout
    assert "20 steps" in shown
    assert "its config cannot be read" in shown
    assert cli.run_json("tune", "server:", "--direct")["recording"]["steps"] == 20


def test_damaged_rows_are_passed_over(monkeypatch):
    record(monkeypatch, 100)
    with Database() as database, database.writing() as connection:
        connection.execute(server_samples.update().values(lengths=[[1], "x", None]))
        connection.execute(servers.update().values(verdicts=[{"gain": "x"}, 3]))
    assert tilefwk.load("server:").recording.trial is None
    with Database() as database, database.writing() as connection:
        connection.execute(server_steps.update().values(steps={"classes": 3}))
    with pytest.raises(tilefwk.InputError, match="no step of this server"):
        tilefwk.load("server:")


def test_a_trial_that_found_nothing_takes_the_simulated_gain_away(monkeypatch):
    monkeypatch.setattr(trial, "PAIRS", 10)
    core = record(monkeypatch, 1, TILEFWK_ORDER="auto")
    core.run(500)
    core._tilefwk.writer._take_turn(Database(), is_last=True)
    report = tilefwk.estimate(tilefwk.load("server:")).to_json()
    assert report["recording"]["trial"]["gain_range"] == pytest.approx([1, 1])
    assert report["stock_gain"] == 1
    page = TestClient(create_app(), base_url="http://localhost").get(
        f"/servers/{report['recording']['key']}"
    )
    assert "The order is off" in page.text


def later(monkeypatch, seconds):
    clock = Fields(time=lambda: time.time() + seconds, monotonic=time.monotonic)
    for module in (recorder, settings, recordings):
        monkeypatch.setattr(module, "time", clock)


@pytest.mark.parametrize(
    ("upgrade", "step_us", "clients", "is_alarm"),
    [
        (True, 24_000, 32, True),
        (False, 24_000, 32, True),
        (True, 20_500, 32, False),
        (True, 30_000, 64, False),
    ],
)
def test_steps_that_grow_at_equal_load_raise_the_alarm(
    monkeypatch, upgrade, step_us, clients, is_alarm
):
    name = "<b>model</b>"
    record(monkeypatch, 400, config(name))
    later(monkeypatch, 5)
    versions = ("0.28.0", "0.28.0rc1") if upgrade else ("0.23.0", "0.23.0.post1")
    record(
        monkeypatch,
        400,
        config(name),
        clients=clients,
        step_us=lambda _: step_us,
        versions=versions,
    )
    client = TestClient(create_app(), base_url="http://localhost")
    found = client.get("/api/overview").json()["regressions"]
    assert f"tilefwk_regressions {is_alarm:.1f}" in client.get("/metrics").text
    assert [each["change_percent"] for each in found] == [pytest.approx(20, abs=3)] * is_alarm
    listed = client.get("/api/servers").json()
    assert len(listed) == 1 + upgrade
    for address in ("/", "/servers", f"/servers/{listed[0]['key']}"):
        page = client.get(address)
        assert (page.status_code, name in page.text) == (200, False)
    assert ("vllm from 0.23.0 to 0.28.0" in page.text) == (is_alarm and upgrade)
    assert client.get("/servers/unknown").status_code == 404


def test_a_schedule_tunes_it_and_reports_its_slowdown(monkeypatch, tmp_path):
    cli.run("schedule", "add", "nightly", "tune", "server:", "--every", "1d", cwd=tmp_path)
    record(monkeypatch, 200, clients=4)
    later(monkeypatch, 5)
    record(monkeypatch, 200, clients=4, step_us=lambda _: 30_000)
    summary = run_schedule(read_schedule("nightly"))
    assert (summary.rows[0]["change"], summary.has_failed) == ("new", False)
    assert "more time a decode step" in summary.headline


def test_retention_prunes_it(monkeypatch, database_url):
    record(monkeypatch, 50, config("old"))
    record(monkeypatch, 50, config("lasting"))
    later(monkeypatch, 1000)
    record(monkeypatch, 70, config("lasting"))
    with Database() as database:
        assert drop_history(database, time.time() + 500)["periods of recorded steps"] >= 2
        assert [each.name for each in recordings.read_servers(database)] == ["lasting"]
        assert all(
            row.recorded_at > time.time() + 500 for row in database.rows(server_samples.select())
        )
    assert tilefwk.load("server:").recording.steps == 70
