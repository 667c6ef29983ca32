"""`tilefwk schedule`, with no service running."""

import json

import pytest
from typer.testing import CliRunner

from support.cli import MATMUL, run, run_json, write_ops
from tilefwk.base.errors import InputError
from tilefwk.cli.schedule import app
from tilefwk.flows.schedule_status import schedule_statuses


def schedule(words):
    return CliRunner().invoke(app, words.split(), catch_exceptions=False).stdout


def test_a_schedule_is_added_run_from_elsewhere_listed_and_removed(tmp_path):
    write_ops(tmp_path, [MATMUL])
    words = ("nightly", "tune", "workload.json", "--cron", "30 2 * * *", "--timezone", "UTC")
    assert "tilefwk serve" in run("schedule", "add", *words, cwd=tmp_path).stdout
    assert run_json("schedule", "run", "nightly", "--direct")["rows"][0]["searched"] == 1
    assert "1 unchanged" in schedule("run nightly --direct")
    (listed,) = json.loads(schedule("list --json"))["schedules"]
    assert (listed["trigger"], listed["last_run"]["status"]) == (
        "cron 30 2 * * * (UTC)",
        "completed",
    )
    assert "completed: Files" in schedule("list")
    schedule("remove nightly")
    assert "no schedules" in schedule("list")


def test_a_taken_name_needs_replace():
    schedule("add check verify --every 1h")
    with pytest.raises(InputError, match="--replace"):
        schedule("add check verify --every 2h")
    schedule("add check verify --every 2h --replace")
    assert [each.trigger for each in schedule_statuses()] == ["every 2h"]


def test_a_damaged_file_hides_no_other_schedule_and_can_be_removed(home, caplog):
    schedule("add good verify --every 1h")
    (home / "schedules" / "bad.json").write_text("{")
    assert [each.name for each in schedule_statuses()] == ["good"]
    assert "bad.json" in caplog.text
    assert "Removed" in schedule("remove bad")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("add a/b verify --every 1h", "cannot name a schedule"),
        ("add a verfy --every 1h", "did you mean verify"),
        ("add a verify --every 1h --budget 5m", "--budget: the verify job does not take"),
        ("add a tune --every 1h", "needs an input"),
        ("add a tune no-such-folder --every 1h", "no such file"),
        ("add a tune . --every 1h --soc 910X", "--soc"),
        ("add a tune . --every 1h --kv-lens many", "--kv-lens"),
        ("add a tune . --every 1h --set autofuse_pgo_algo=fastest", "fastest"),
        ("add a misses --every 1h --trials -1", "trials"),
        ("add a retention --every 1h --keep forever", "--keep"),
        ("run a", "no schedule a"),
        ("remove a", "no schedule a"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_saved(words, said):
    with pytest.raises(InputError, match=said):
        schedule(words)
    assert schedule_statuses() == []
