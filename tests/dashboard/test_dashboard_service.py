"""Who is answered, what happens without a sound store, and the two commands."""

import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from support.cli import TILEFWK, run
from support.dashboard import client_of
from support.postgres import free_port
from support.stores import contents, made_up_entry, store
from tilefwk.dashboard.guard import Access
from tilefwk.flows.address import announced
from tilefwk.schedules.definitions import Schedule, VerifyJob, save_schedule
from tilefwk.schedules.triggers import Interval
from tilefwk.storage.database import Database
from tilefwk.storage.runs import recorded_run, save_results
from tilefwk.storage.searches import read_searches

READS = ("/", "/runs", "/entries", "/entries.csv", "/api/overview", "/api/runs", "/api/entries")


def test_a_missing_store_reads_as_empty_and_is_not_created(home):
    client = client_of()
    for path in (*READS, "/healthz", "/metrics", "/api/openapi.json"):
        assert client.get(path).status_code == 200
    assert not home.exists()
    store(made_up_entry())
    assert client.get("/api/overview").json()["entries"]["total"] == 1


def test_browsing_changes_nothing(tuned):
    before = contents(tuned.url)
    for path in (*READS, "/runs/1", *(f"/kernels/{each.hash}" for each in tuned.report.kernels)):
        assert tuned.client.get(path).status_code == 200
    assert tuned.client.post("/api/entries").status_code == 405
    assert contents(tuned.url) == before


@pytest.mark.parametrize("fault", ["not a database", "server down"])
def test_an_unusable_store_is_explained_without_its_password(fault, tmp_path):
    (tmp_path / "junk.db").write_text("junk" * 100)
    with socket.socket() as closed:  # bound but not listening, so connections are refused
        closed.bind(("127.0.0.1", 0))
        down = f"postgresql://me:hunter2@127.0.0.1:{closed.getsockname()[1]}/db?password=hunter2"
        client = client_of(down if fault == "server down" else f"sqlite:///{tmp_path}/junk.db")
        for answer in map(client.get, READS):
            assert answer.status_code == 503
            assert "use the store" in answer.text
            assert "hunter2" not in answer.text
        assert client.get("/healthz").status_code == 503
        assert "tilefwk_store_up 0" in client.get("/metrics").text


def test_on_loopback_only_loopback_names_are_answered():
    client = client_of()
    for host in ("localhost:8050", "127.0.0.1", "[::1]:1"):
        assert client.get("/api/runs", headers={"host": host}).status_code == 200
    for host in ("other.example", "localhost.example:8050", "127.0.0.1.example", "", "[::1"):
        assert client.get("/api/runs", headers={"host": host}).status_code == 400


def test_elsewhere_all_data_needs_the_token():
    client, named = client_of(access=Access("0.0.0.0", 's3;"t')), {"host": "tuner.example"}
    for path in (*READS, "/metrics", "/?token=wrong", "/?token="):
        assert client.get(path, headers=named | {"authorization": "Bearer no"}).status_code == 401
    assert "tilefwk.db" not in client.get("/").text
    assert client.get("/healthz").json() == {"status": "ok"}
    assert client.get("/", headers=named | {"authorization": 'Bearer s3;"t'}).status_code == 200
    signed_in = client.get("/entries", params={"token": 's3;"t', "q": "add"})
    assert (signed_in.status_code, signed_in.url) == (200, "http://localhost/entries?q=add")


def test_every_answer_carries_a_policy_that_allows_no_inline_script():
    client = client_of()
    for path in ("/", "/nowhere", "/static/dashboard.js"):
        policy = client.get(path).headers["content-security-policy"]
        assert "default-src 'none'; script-src 'self';" in policy
    assert client.get("/docs").status_code == 404


def test_a_schedule_shows_its_last_run_and_while_served_its_next():
    now, client = time.time(), client_of()
    hourly = Interval(seconds=3600, anchor=now)
    save_schedule(Schedule(name="nightly", job=VerifyJob(), trigger=hourly))
    with (
        Database() as database,
        recorded_run(database, "schedule nightly", "verify", "", {}) as run_id,
        database.writing() as connection,
    ):
        save_results(connection, run_id, {"headline": "All is well.", "rows": [{"file": "<b>"}]})
    assert "needs <code>tilefwk serve" in client.get("/").text
    with announced("http://127.0.0.1:0/api"):
        (schedule,) = client.get("/api/overview").json()["schedules"]
        assert "in 60 min" in client.get("/").text
    assert (schedule["last_run"]["id"], schedule["next_at"]) == (run_id, now + 3600)
    assert re.search("All is well.*&lt;b&gt;", client.get("/runs/1").text, re.DOTALL)


def test_the_command_serves_until_interrupted_and_refuses_a_taken_port():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([TILEFWK, "dashboard", "--port", "0"], **pipes) as process:
        try:
            address = httpx.URL(process.stdout.readline().split()[-1])
            assert address.host == "127.0.0.1"
            assert httpx.get(address, timeout=60, trust_env=False).status_code == 200
            refusal = run("dashboard", "--port", address.port, code=1).stderr
            assert refusal == f"error: port {address.port} is in use; choose another with --port\n"
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_the_command_refuses_another_address_without_a_token():
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so that no bind could succeed
        port = taken.getsockname()[1]
        done = run("dashboard", "--host", "0.0.0.0", "--port", port, code=2)
    assert "add --token" in done.stderr


def test_optuna_dashboard_opens_the_studies(tuned, tmp_path):
    journal, kernel, port = tmp_path / "studies.log", tuned.kernels["attention"], free_port()
    assert "no trials" in run("studies", "-o", journal, "--kernel", "%", code=2).stderr
    run("studies", "-o", journal)
    with Database() as database:
        (search,) = read_searches(database, kernel.hash)
    viewer = Path(sys.executable).with_name("optuna-dashboard")
    command = [viewer, journal, "--host", "127.0.0.1", "--port", str(port)]
    patient = httpx.HTTPTransport(retries=8)
    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=patient, timeout=60) as client,
    ):
        try:
            studies = client.get("/api/studies").json()["study_summaries"]
            (ours,) = (each for each in studies if kernel.hash in each["study_name"])
            trials = client.get(f"/api/studies/{ours['study_id']}").json()["trials"]
        finally:
            process.kill()
    assert any(each["study_name"].startswith("AutoFuse thresholds") for each in studies)
    times_us = [trial["values"][0] for trial in trials if trial["state"] == "Complete"]
    assert times_us == [trial["time_us"] for trial in search.trials if trial["time_us"]]
