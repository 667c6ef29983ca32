"""Several devices at once."""

import json
import random
import signal
import threading
from collections import defaultdict

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.cli import write_ops
from support.devices import FakeDevice, script, tune
from support.processes import has_ended, started, wait_until
from tilefwk import InputError
from tilefwk.tuning.device.dispatch import Assignment, Assignments

FIELDS = {"kind": "custom", "parameters": {"block": [1, 2]}, "default": {"block": 1}}
OPS = [FIELDS | {"name": f"k{number}"} for number in range(6)]
RUNS = 2 * 3 + 10  # of each of them


def time_us(run):
    """Devices differ by more than tilings do, so a comparison across two would show."""
    return 100 * 3 ** int(run["device"]) / run["tiling"]["block"]


def devices_of(runs):
    found = defaultdict(set)
    for run in runs:
        found[run["name"]].add(run["device"])
    return found


def test_devices_measure_different_kernels_at_once(database_url):
    all_at_work = threading.Barrier(3, timeout=60)

    def measure(run):
        if sum(each["device"] == run["device"] for each in device.runs) == 1:
            all_at_work.wait()
        return time_us(run)

    device = FakeDevice(measure)
    report = tune(*OPS, measure=device, device=[0, 1, 2])
    assert [kernel.gain for kernel in report.kernels] == [2] * 6
    assert all(len(each) == 1 for each in devices_of(device.runs).values())
    assert sum(report.device.runs_by_device.values()) == len(device.runs) == 6 * RUNS
    assert tune(*OPS, measure=device, device="3").evaluations == 0


@pytest.mark.parametrize("sound_runs", [0, 9])
@pytest.mark.parametrize("fault", ["no time", {"time_us": 1, "correct": False}], ids=str)
def test_a_device_that_keeps_failing_is_set_aside(sound_runs, fault):
    has_failed_twice = threading.Event()

    def measure(run):
        on_it = [each for each in device.runs if each["device"] == "1"]
        if run["device"] == "0":
            assert has_failed_twice.wait(60)
        elif len({each["name"] for each in on_it}) == 2:
            has_failed_twice.set()
        return fault if run["device"] == "1" and len(on_it) > sound_runs else time_us(run)

    device = FakeDevice()
    report = tune(*OPS, measure=lambda run: device.runs.append(run) or measure(run), device="0, 1")
    assert [(kernel.default_us, kernel.time_us) for kernel in report.kernels] == [(100, 50)] * 6
    assert (list(report.device.set_aside), report.device.failures) == (["1"], ())
    assert "Device 1 was set aside" in report.warnings[0]
    assert len({run["name"] for run in device.runs if run["device"] == "1"}) == 2


def test_kernels_that_fail_everywhere_cost_no_device_its_place():
    report = tune(
        *OPS, measure=lambda run: time_us(run) if run["name"] > "k3" else 0, device=[0, 1]
    )
    assert [kernel.name for kernel in report.kernels] == ["k4", "k5"]
    assert (len(report.device.unmeasured), report.device.set_aside) == (4, {})


@given(st.integers(0, 2**32))
def test_every_kernel_ends_whatever_fails_and_runs_if_any_device_can_run_it(seed):
    chance, devices = random.Random(seed), ["0", "1", "2"]
    bad_devices, bad_kernels = (
        set(chance.sample(devices, seed % 4)),
        set(chance.sample(range(9), 3)),
    )
    assignments, ran = Assignments(devices), set()
    assignments.waiting += [
        Assignment(n, "", chance.choice([None, "7", *devices])) for n in range(9)
    ]
    while True:
        for device in sorted(set(devices) - assignments.running.keys()):
            assignments.take(device)
        if not assignments.running:
            break
        device = chance.choice(sorted(assignments.running))
        if device in bad_devices or assignments.running[device].job in bad_kernels:
            assignments.fail(device, "broken")
        else:
            ran.add(assignments.running[device].job)
            assignments.finish(device)
    assert not assignments.waiting
    assert ran == (set() if len(bad_devices) == 3 else set(range(9)) - bad_kernels)
    assert assignments.set_aside.keys() <= bad_devices


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_broken_tune_loses_no_finished_run_and_resumes_on_the_same_devices(tmp_path, ending):
    log, stalled = tmp_path / "runs", tmp_path / "stalled"
    body = f"""echo "$(grep -m1 '"name"' "$1" | tr -d ' ') $TILEFWK_DEVICE" >> {log}
if [ "$(grep -c " $TILEFWK_DEVICE$" {log})" = 9 ]; then echo $$ >> {stalled}; exec sleep 600; fi
grep -q 'is_default.: true' "$1" && echo 100 || echo 50"""
    arguments = (
        "tune",
        write_ops(tmp_path, OPS[:2]),
        "--direct",
        "--measure",
        script(tmp_path, body),
    )
    with started(*arguments, "--device", "0,1") as process:
        wait_until(lambda: stalled.exists() and len(stalled.read_text().split()) == 2)
        commands = [psutil.Process(int(each)) for each in stalled.read_text().split()]
        process.send_signal(ending)
        process.wait(60)
    for command in commands if ending == signal.SIGKILL else ():
        command.kill()
    wait_until(lambda: all(map(has_ended, commands)))
    with started(*arguments, "--device", "1,0", "--json") as process:
        report = json.loads(process.communicate()[0])
    assert report["evaluations"] == 2 * (RUNS - 8)
    assert len(set(log.read_text().splitlines())) == 2


def test_runs_that_one_kernel_leaves_go_to_the_next_within_the_budget():
    device = FakeDevice(time_us)
    options = {"measure": device, "measure_candidates": 1, "measure_budget": 70, "device": [0, 1]}
    report = tune(*OPS, **options)
    assert (len(report.kernels), len(device.runs)) == (4, 4 * RUNS)
    assert tune(*OPS, **options).evaluations == 0


@pytest.mark.parametrize("devices", ["0,0", "0,", "0-3", [], [0, "a/b"], range(65)], ids=str)
def test_a_bad_list_of_devices_is_refused(devices):
    with pytest.raises(InputError, match="device"):
        tune(*OPS, measure=time_us, device=devices)
