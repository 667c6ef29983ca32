"""One real `tilefwk serve`, on PostgreSQL, and what runs beside it."""

import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from distributed import LocalCluster

import tilefwk
from support.cli import MATMUL, run, run_json, write_ops
from support.postgres import PASSWORD, free_port, new_database
from support.processes import assert_strangers_are_refused, followed, listening_ports, wait_until
from support.tunes import is_searching, matmuls, newest_run, winners, winners_here
from tilefwk.flows.address import lasting_login, login_file, service_login
from tilefwk.flows.schedule_status import schedule_statuses
from tilefwk.schedules.definitions import (
    MissesJob,
    RetentionJob,
    Schedule,
    VerifyJob,
    only_run_of,
    remove_schedule,
    save_schedule,
)
from tilefwk.schedules.triggers import parse_trigger
from tilefwk.storage.database import Database
from tilefwk.storage.tables import entries, runs

ANY_PORTS = ("--prefect-port", 0, "--dashboard-port", 0)
FLAKY_TASKS = """
import json
from tilefwk.base.errors import InputError
from prefect import flow
from tilefwk.flows.tasks import task_runner
tries = {"flaky": 0, "broken": 0, "bad input": 0}
def work(name):
    tries[name] += 1
    if name == "flaky" and tries[name] == 2:
        return "done"
    raise InputError("bad") if name == "bad input" else OSError("broken")
@flow
def attempt(name):
    with task_runner() as runner:
        return list(runner([(name, lambda: work(name))]))
states = {name: attempt(name, return_state=True).name for name in tries}
print(json.dumps({name: [tries[name], states[name]] for name in tries}))
"""


class Service:
    def __init__(self, stack, env):
        self._stack, self.env = stack, env

    def start(self):
        self.command = self._stack.enter_context(followed("serve", *ANY_PORTS, env=self.env))
        self.command.until(lambda: "Dashboard" in self.command.stdout)
        self.ui, self.dashboard = re.findall(r"http://127\.0\.0\.1:\d+", self.command.stdout)
        self.login_file = Path(re.search(r"login in (\S+)\. ", self.command.stderr)[1])
        self.auth = tuple(self.login_file.read_text().split(":"))
        self.variables = {
            "PREFECT_API_URL": f"{self.ui}/api",
            "PREFECT_API_AUTH_STRING": self.login_file.read_text(),
        }

    def post(self, path, body):
        answer = httpx.post(f"{self.ui}/api/{path}", json=body, auth=self.auth, timeout=120)
        return answer.raise_for_status().json()

    def read(self, what, **filters):
        return self.post(f"{what}/filter", filters)

    def deployment(self, name):
        return next((each for each in self.read("deployments") if each["name"] == name), None)

    def flow_run_of(self, path):
        flow_runs = self.read("flow_runs", flows={"name": {"any_": ["tilefwk-tune"]}})
        return [each for each in flow_runs if each["parameters"].get("input_name") == str(path)]

    def fire(self, name):
        """As the UI's Run button does. Gives the state that the run ends in."""
        deployment = self.command.until(lambda: self.deployment(name))
        path = f"deployments/{deployment['id']}/create_flow_run"
        run_id = self.post(path, {"state": {"type": "SCHEDULED"}})["id"]
        ended = {"id": {"any_": [run_id]}, "end_time": {"is_null_": False}}
        return self.command.until(lambda: self.read("flow_runs", flow_runs=ended))[0]["state"]


@pytest.fixture(scope="module")
def running(tmp_path_factory, postgres_server):
    home = tmp_path_factory.mktemp("service")
    env = {"TILEFWK_HOME": str(home), "TILEFWK_DB": new_database(postgres_server)}
    run("schedule", "add", "leap", "verify", "--cron", "0 3 29 2 *", env=env)
    with ExitStack() as stack:
        service = Service(stack, env)
        service.start()
        yield service


@pytest.fixture
def service(running, monkeypatch):
    for name, value in running.env.items():
        monkeypatch.setenv(name, value)
    if running.command.has_ended():
        running.start()
    return running


@contextmanager
def scheduled(name, job, every="90d"):
    schedule = Schedule(name=name, job=job, trigger=parse_trigger(None, every, None, 0))
    save_schedule(schedule)
    try:
        yield schedule
    finally:
        remove_schedule(name)


def test_the_ui_and_the_dashboard_answer_on_loopback_only(service):
    assert (
        "<html"
        in httpx.get(service.ui, headers={"accept": "text/html"}, follow_redirects=True).text
    )
    assert httpx.get(f"{service.dashboard}/healthz").is_success
    service.command.until(lambda: service.deployment("leap"))
    sockets = [each for part in service.command.survivors() for each in part.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_no_port_of_the_service_obeys_a_stranger(service):
    service.command.until(lambda: service.deployment("leap"))
    ports = set(listening_ports(service.command.survivors()))
    assert {int(each.rpartition(":")[2]) for each in (service.ui, service.dashboard)} <= ports
    assert_strangers_are_refused(int(service.ui.rpartition(":")[2]))
    for port in ports:  # the third is the runner's, on which its flows give a token of their own
        with suppress(httpx.TransportError):
            assert httpx.post(f"http://127.0.0.1:{port}/api/variables/", json={}).is_client_error
    assert service.read("variables") == []
    assert service.login_file.stat().st_mode & 0o777 == 0o600


def test_a_login_that_others_could_read_is_replaced(home):
    home.mkdir()
    first = lasting_login()
    assert lasting_login() == first
    login_file().chmod(0o644)
    assert service_login() is None
    assert lasting_login() not in (first, "")


def test_the_run_button_outlasts_another_writer_of_prefects_database(service):
    deployment = service.command.until(lambda: service.deployment("leap"))
    path = f"deployments/{deployment['id']}/create_flow_run"
    file = Path(service.env["TILEFWK_HOME"], "prefect", "prefect.db")
    with closing(sqlite3.connect(file, timeout=60, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        timer = threading.Timer(1, other.rollback)
        timer.start()
        created = service.post(path, {"name": "pressed", "state": {"type": "CANCELLED"}})
        timer.join()
    pressed = service.read("flow_runs", flow_runs={"name": {"any_": ["pressed"]}})
    assert [each["id"] for each in pressed] == [created["id"]]


def test_a_configured_server_that_wants_a_login_says_so(service, tmp_path):
    env = {"PREFECT_API_URL": f"{service.ui}/api", "TILEFWK_HOME": str(tmp_path)}
    path = write_ops(tmp_path, matmuls(1, n=1408))
    assert "set PREFECT_API_AUTH_STRING" in run("tune", path, code=1, env=env).stderr


def test_a_second_service_on_one_home_is_refused(service):
    assert "already running" in run("serve", *ANY_PORTS, code=1).stderr


def test_a_taken_port_names_its_option():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = ("--prefect-port", 0, "--dashboard-port", taken.getsockname()[1])
        assert "choose another --dashboard-port" in run("serve", *ports, code=1).stderr


def test_a_schedule_fires_and_a_miss_becomes_a_hit(service):
    op = tilefwk.make_op(**MATMUL | {"k": 1111})
    with tilefwk.open_cache() as cache:
        assert cache.lookup(op, "910B2").source in ("default", "neighbor")
    completed = (runs.c.command == "schedule learn", runs.c.status == "completed")
    with scheduled("learn", MissesJob(budget_seconds=60), every="15s"):
        service.command.until(lambda: newest_run(*completed))
    with tilefwk.open_cache() as cache:
        assert cache.lookup(op, "910B2").source == "cache"
    service.command.until(lambda: not service.deployment("learn"))


def test_a_firing_is_skipped_while_the_last_run_goes_on(service):
    with scheduled("busy", VerifyJob()) as schedule, only_run_of(schedule):
        assert service.fire("busy")["name"] == "Skipped"
    assert newest_run(runs.c.command == "schedule busy") is None


def test_a_damaged_entry_fails_the_verifying_flow(service, tmp_path):
    path = write_ops(tmp_path, [MATMUL | {"k": 2222}])
    damaged = entries.c.hash == tilefwk.tune(tilefwk.load(path), direct=True).kernels[0].hash
    with Database() as database, database.writing() as connection:
        connection.execute(entries.update().where(damaged).values(blob=b"torn"))
    state = service.fire("leap")
    assert (state["type"], "Damaged or regressed: 1" in state["message"]) == ("FAILED", True)
    assert newest_run(runs.c.command == "schedule leap").status == "failed"


def test_a_killed_tune_resumes_on_the_services_server(service, tmp_path):
    path = write_ops(tmp_path, matmuls(30))
    with followed("tune", path) as tune:
        tune.until(lambda: is_searching(tune))
        tune.end_with(signal.SIGKILL)
    assert not tune.descendants
    kept = newest_run().kernels_searched
    sources = [kernel["source"] for kernel in run_json("tune", path)["kernels"]]
    assert sources == ["cache"] * kept + ["tuned"] * (30 - kept)
    assert "COMPLETED" in [each["state_type"] for each in service.flow_run_of(path)]


def test_a_task_is_retried_unless_its_input_is_bad(service):
    with followed("-c", FLAKY_TASKS, program=sys.executable, env=service.variables) as script:
        tries = script.result()
    assert tries == {"flaky": [2, "Completed"], "broken": [3, "Failed"], "bad input": [1, "Failed"]}


OWN_FLOW = """
import json, os, sys
from prefect import flow
from prefect.settings import get_current_settings
from pydantic import SecretStr
import tilefwk
before = dict(os.environ), get_current_settings()
from tilefwk.flows import tune_flow
@flow(name="own")
def own(path, other):
    report = tune_flow(path, trials=0, url=SecretStr(os.environ["TILEFWK_DB"]))
    return [report, tilefwk.tune(tilefwk.load(other), trials=0).to_json()]
reports = own(*sys.argv[1:])
assert before == (dict(os.environ), get_current_settings())
print(json.dumps(reports))
"""


def test_the_flow_and_a_tune_are_subflows_of_a_users_own(service, tmp_path):
    path, other = (write_ops(tmp_path, matmuls(2, n=n), name=f"{n}.json") for n in (640, 896))
    (tmp_path / ".env").write_text("\n".join(map("=".join, service.variables.items())))
    env = {"TILEFWK_HOME": str(tmp_path)}
    with followed(
        "-c", OWN_FLOW, path, other, program=sys.executable, env=env, cwd=tmp_path
    ) as own:
        reports = own.result()
    assert [kernel["source"] for each in reports for kernel in each["kernels"]] == ["tuned"] * 4
    assert winners(reports[0]) == winners(run_json("replay", path, "--strict"))
    (parent,) = service.read("flow_runs", flows={"name": {"any_": ["own"]}})
    children = service.read("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [parent["id"]]}})
    assert [each["state_type"] for each in children] == ["COMPLETED"] * 2
    assert PASSWORD not in str(children)


def test_the_flow_is_served_like_any_other(service, tmp_path):
    path = write_ops(tmp_path, matmuls(2, n=1152))
    script = (
        f"import tilefwk.flows as f; f.tune_flow.serve('mine', parameters={{'input': '{path}'}})"
    )
    env = service.variables | {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    with followed("-c", script, program=sys.executable, env=env, cwd=tmp_path):
        assert service.fire("mine")["type"] == "COMPLETED"
    assert run_json("replay", path, "--strict")["evaluations"] == 0


@contextmanager
def dask_cluster():
    """Its workers know neither the store nor the Prefect server."""
    quiet = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=0, host="127.0.0.1", **quiet) as cluster, ExitStack() as stack:
        options = "--no-nanny --nthreads 1 --host 127.0.0.1 --dashboard-address 127.0.0.1:0"
        worker = ["-m", "distributed.cli.dask_worker", cluster.scheduler_address, *options.split()]
        env = {"TILEFWK_DB": "none", "PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api"}
        workers = {
            name: stack.enter_context(
                followed(*worker, "--no-dashboard", "--name", name, program=sys.executable, env=env)
            )
            for name in ("one", "two")
        }
        wait_until(lambda: len(cluster.scheduler.workers) == 2)
        yield cluster, workers


def test_dask_loses_nothing_with_a_worker_and_a_configured_server_is_used(service, tmp_path):
    path = write_ops(tmp_path, matmuls(20, n=768))
    env = service.variables | {"TILEFWK_HOME": str(tmp_path)}
    with (
        dask_cluster() as (cluster, workers),
        followed("tune", path, "--json", "--dask", cluster.scheduler_address, env=env) as tune,
    ):
        tune.until(lambda: is_searching(tune))
        states = list(cluster.scheduler.workers.values())
        busy = tune.until(lambda: next((each for each in states if each.processing), None))
        workers[busy.name].process.kill()
        report = tune.result()
        assert len(cluster.scheduler.workers) == 1
    assert {kernel["source"] for kernel in report["kernels"]} == {"tuned"}
    assert winners(report) == winners_here(path, tmp_path)
    assert [each["state_type"] for each in service.flow_run_of(path)] == ["COMPLETED"]


def test_the_password_is_in_no_file_page_or_command_line(service):
    assert PASSWORD in os.environ["TILEFWK_DB"]
    if not newest_run():
        service.fire("leap")
    shown = [
        service.command.stdout,
        service.command.stderr,
        run("schedule", "list", "--json").stdout,
    ]
    shown += [httpx.get(service.dashboard + page).text for page in ("/", "/healthz", "/metrics")]
    shown += [httpx.get(f"{service.ui}/api/admin/settings", auth=service.auth).text]
    shown += [" ".join(each.cmdline()) for each in service.command.survivors()]
    assert not [text for text in shown if PASSWORD in text or service.auth[1] in text]
    found = ["grep", "-rlF", "--exclude-dir=ui", PASSWORD, service.env["TILEFWK_HOME"]]
    assert subprocess.run(found, check=False).returncode == 1  # Prefect's database is there too


def test_retention_run_by_hand_forgets_prefects_old_runs(service):
    ended = {"state": {"type": {"any_": ["COMPLETED", "FAILED"]}}}
    ours = {"name": {"any_": ["tilefwk-tune", "tilefwk-schedule"]}}
    if not service.read("flow_runs", flows=ours, flow_runs=ended):
        service.fire("leap")
    with scheduled("tidy", RetentionJob(keep_seconds=0)):
        assert re.search(r"Prefect runs [1-9]", run("schedule", "run", "tidy").stdout)
    left = service.read("flow_runs", flows=ours, flow_runs=ended)
    assert [each["name"] for each in left] == ["tidy"]


def test_schedules_survive_and_no_process_does_when_the_service_ends(service):
    service.command.until(lambda: service.deployment("leap"))
    assert service.command.end_with(signal.SIGKILL) == -signal.SIGKILL
    assert len(service.command.descendants) >= 6  # three parts, each with its supervisor
    assert [(each.is_served, each.next_at) for each in schedule_statuses()] == [(False, None)]
    with scheduled("later", VerifyJob()):
        service.start()
        service.command.until(lambda: service.deployment("later"))
    assert service.deployment("leap")["schedules"][0]["schedule"]["cron"] == "0 3 29 2 *"
    assert all(each.is_served and each.next_at for each in schedule_statuses())
    assert service.command.end_with(signal.SIGTERM) == 0


def test_ctrl_c_stops_a_service_that_is_still_starting():
    with followed("serve", *ANY_PORTS) as serve:
        serve.until(lambda: len(serve.descendants) >= 4)
        assert serve.end_with(signal.SIGINT) == 0
