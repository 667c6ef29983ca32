"""Real processes as the measuring command."""

import json
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from support.cli import MATMUL, run, run_json, write_ops
from support.devices import CUSTOM, script, tune, workload_of
from support.processes import has_ended, started, wait_until
from tilefwk import InputError
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target
from tilefwk.tuning.device.device import open_devices
from tilefwk.tuning.device.program import ProgramRunner
from tilefwk.tuning.device.runner import RunFailedError
from tilefwk.tuning.device.runs import Runs
from tilefwk.tuning.device.settings import MeasureSettings

EXAMPLES = Path(__file__).parents[2] / "examples" / "measure"
TINY = CUSTOM | {"parameters": {"block": [16, 32, 64]}, "default": {"block": 16}}
BLOCK = """block=$(sed -n '/"tiling": {/{n;s/[^0-9]//g;p}' "$1")"""
QUICK = f"{BLOCK}\necho $((6400 / block))"


def run_once(command, **options):
    workload = workload_of(TINY)
    template = template_for(workload.ops[0], Target(workload.chip))
    with open_devices(["0"]) as (device,):
        runs = Runs(ProgramRunner(template, MeasureSettings(command, **options)), device)
        if (time_us := runs.run_once(template.default_tiling())) is None:
            raise RunFailedError(runs.measurements[0].failure)
    return time_us


def has_gone(process_id):
    try:
        return has_ended(psutil.Process(process_id))
    except psutil.NoSuchProcess:
        return True


def test_the_path_is_appended_or_fills_the_placeholder(tmp_path):
    last = script(tmp_path, 'test "$1" = -v && test -f "$2" && echo $#')
    within = script(tmp_path, 'test -f "${1#--in=}" && echo $#', "within.sh")
    assert run_once(f"{last} -v") == 2
    assert run_once(f"{within} --in={{}} a b") == 3


def test_every_run_has_a_fresh_output_folder(tmp_path):
    command = script(tmp_path, 'cd "$TILEFWK_OUTPUT"; touch "own$$"; ls | wc -l')
    assert [run_once(command), run_once(command)] == [1, 1]


def test_no_shell_sees_text_from_a_workload(tmp_path):
    name = f"$(touch {tmp_path}/made); `touch {tmp_path}/made` {{}}"
    command = script(tmp_path, f'cp "$1" {tmp_path}/seen.json; echo 5')
    tune(TINY | {"name": name}, measure=["sh", "-c", f"{command} {{}}"], measure_repeats=1)
    assert json.loads((tmp_path / "seen.json").read_text())["name"] == name
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("echo 'ub overflow' >&2; exit 3", "exited with 3: ub overflow"),
        ("kill -SEGV $$", "died (Segmentation fault)"),
        ("echo nan; exit", "gave 'nan'"),
        ("echo -4; exit", "gave '-4.0'"),
        ("head -c 17000000 /dev/zero; exit", "printed more than 16 MiB"),
    ],
)
def test_a_bad_run_costs_one_candidate_is_named_and_is_not_retried(tmp_path, body, reason):
    command = script(tmp_path, f"{BLOCK}\nif [ $block = 64 ]; then {body}; fi\n{QUICK}")
    first, wider = tune(TINY, measure=command), tune(TINY, measure=command, measure_candidates=50)
    assert first.kernels[0].tiling == {"block": 32}
    for report in (first, wider):
        (failure,) = report.device.failures
        assert failure.tiling == {"block": 64}
        assert reason in failure.reason
    assert wider.evaluations == 0


def test_a_hang_is_killed_with_its_whole_process_group(tmp_path):
    command = script(tmp_path, f"sleep 600 & echo $! > {tmp_path}/child; wait")
    with pytest.raises(RunFailedError, match="timed out after 2 s"):
        run_once(command, timeout=2)
    wait_until(lambda: has_gone(int((tmp_path / "child").read_text())), 20)


def test_a_callable_that_hangs_is_interrupted():
    with pytest.raises(RunFailedError, match="timed out"):
        run_once(lambda _: time.sleep(600), timeout=0.05)


@pytest.mark.parametrize("command", ["no-such-program", "", "echo 'open", "echo 1 | cat", 5])
def test_a_command_that_cannot_run_is_an_error_before_any_work(command, home):
    with pytest.raises(InputError, match="measure"):
        tune(TINY, measure=command)
    assert not home.exists()


def test_a_mended_script_gets_its_baseline_retried_and_no_candidate_was_blamed(tmp_path, caplog):
    command = script(tmp_path, "echo 'no libascendcl.so' >&2; exit 127")
    broken = tune(TINY, measure=command)
    assert (broken.kernels, broken.device.runs) == ((), 1)
    assert "libascendcl" in broken.device.unmeasured["scan"]
    assert "baseline failed" in caplog.text
    mended = tune(TINY, measure=script(tmp_path, QUICK))
    assert (mended.kernels[0].tiling, mended.device.failures) == ({"block": 64}, ())


def test_one_measurement_at_a_time_holds_a_device(tmp_path):
    busy = f"{tmp_path}/busy$TILEFWK_DEVICE"
    command = script(tmp_path, f"mkdir {busy} || exit 1; sleep 0.05; rmdir {busy}; echo 1")
    with ThreadPoolExecutor(4) as threads:  # each opens the lock anew, as a process would
        assert list(threads.map(run_once, [command] * 8)) == [1] * 8


def test_the_msprof_wrapper_is_read_from_its_table_and_warns_of_a_low_clock(
    tmp_path, monkeypatch, caplog
):
    table = "Op Name,Task Duration(us),Current Freq,Rated Freq\\nadd,7.5,800,1650"
    body = f'test -f "$7" && printf "{table}" > "${{5#--output=}}/OpBasicInfo.csv"'
    script(tmp_path, body, "msprof")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert run_once([EXAMPLES / "msprof.sh", "add", "./launch"]) == 7.5
    assert "800 MHz, below the rated 1650" in caplog.text


@pytest.mark.parametrize(("visible", "device", "card"), [("4,5", 1, "5"), ("", 1, "1")])
def test_devices_count_among_the_visible_ones(tmp_path, monkeypatch, visible, device, card):
    seen = tmp_path / "seen"
    script(tmp_path, f'echo "$ASCEND_RT_VISIBLE_DEVICES $6" > {seen}; echo 5', "msprof")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(tempfile, "tempdir", str(locks := tmp_path / "locks"))
    locks.mkdir()
    options = {"measure": [EXAMPLES / "msprof.sh", "add", "./launch"], "measure_repeats": 1}
    tune(TINY | {"l2": "warm"}, device=device, **options)
    assert seen.read_text().split() == [card, "--replay-mode=application"]
    assert [each.name for each in locks.glob("*device*")] == [f"tilefwk-device-{card}.lock"]


def test_a_device_that_is_not_visible_is_refused_before_any_work(monkeypatch, home):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5")
    with pytest.raises(InputError, match=r"no device 4.*leaves 2, numbered from 0"):
        tune(TINY, measure="true", device=4)
    assert not home.exists()


def test_a_killed_tune_resumes_and_repeats_no_finished_run(tmp_path):
    log, path = tmp_path / "runs", write_ops(tmp_path, [TINY])
    stall = f'echo $$ >> {log}; test "$(wc -l < {log})" = 6 && exec sleep 600'
    arguments = ("tune", path, "--direct", "--measure", script(tmp_path, f"{stall}\n{QUICK}"))
    with started(*arguments) as process:
        wait_until(lambda: log.exists() and len(log.read_text().split()) == 6)
        process.kill()
    with started(*arguments, "--json") as process:
        assert "another process is measuring on device 0" in process.stderr.readline()
        os.kill(int(log.read_text().split()[5]), signal.SIGKILL)  # the first tune's command
        report = json.loads(process.communicate()[0])
    assert report["kernels"][0]["tiling"] == {"block": 64}
    assert report["evaluations"] == 3 * 3 + 10 - 5


def test_the_shipped_cpu_kernel_is_tuned_checked_and_replayed():
    workload, program = EXAMPLES / "transpose.yaml", EXAMPLES / "transpose.py"
    options = ("--measure", program, "--check", f"{program} --check", "--measure-candidates", 4)
    tuned = run_json("tune", workload, "--direct", "--measure-repeats", 1, *options)
    assert tuned["timing"] == "measured"
    assert tuned["device"]["failures"] == []
    assert 0 < tuned["time_us"] <= tuned["default_us"]
    replayed = run_json("replay", workload, "--strict")
    assert replayed["kernels"][0] == tuned["kernels"][0] | {"source": "cache"}


def test_a_schedule_measures_from_the_folder_where_it_was_added(tmp_path):
    path = write_ops(tmp_path, [TINY])
    script(tmp_path, QUICK)
    options = ("--every", "1h", "--measure", "./measure.sh", "--toolchain", "cann-9")
    run("schedule", "add", "nightly", "tune", path, *options, cwd=tmp_path)
    (row,) = run_json("schedule", "run", "nightly", "--direct", cwd="/")["rows"]
    assert (row["default_us"], row["time_us"]) == (400, 100)


def test_a_prefect_flow_measures_as_a_direct_run_does(tmp_path):
    path = write_ops(tmp_path, [TINY, MATMUL])
    command = script(tmp_path, f'grep -q \'"kind": "matmul"\' "$1" && echo 7 && exit\n{QUICK}')
    options = ("--trials", 2, "--measure-repeats", 1, "--device", "0,1")
    report = run_json("tune", path, "--measure", command, *options)
    assert all(report["device"]["runs_by_device"].values())
    times = [(each["timing"], each["default_us"], each["time_us"]) for each in report["kernels"]]
    assert times == [("measured", 400, 100), ("measured", 7, 7)]
