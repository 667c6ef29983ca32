"""The device loop with a runner of its own, as a new kind of run would use it."""

import math
import random
import tempfile

from support.devices import CUSTOM, workload_of
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.keys import measurements_hash, measurements_hashes
from tilefwk.storage.database import Database
from tilefwk.storage.measurements import read_measurements
from tilefwk.tuning.device.device import Device
from tilefwk.tuning.device.loop import best_of, find_winner
from tilefwk.tuning.device.runner import Reading, RunFailedError, Runner
from tilefwk.tuning.device.runs import Runs

TIMES_US = {(0, 0): 100, (1, 0): 60, (2, 0): None, (3, 0): 90}


def template_of(fields):
    workload = workload_of(fields)
    return template_for(workload.ops[0], Target(workload.chip))


class TableRunner(Runner):
    def __init__(self):
        super().__init__(template_of(CUSTOM))
        self.asked = []

    def describe(self, tiling):
        return {"row": tiling[0]}

    def run(self, run):
        self.asked.append(run)
        if (time_us := TIMES_US[run.tiling]) is None:
            raise RunFailedError("out of memory")
        return Reading(time_us, figures={"half": time_us / 2})


def contest(runs):
    return find_winner(
        runs, [(0, 0)], lambda baseline: best_of(runs, baseline, TIMES_US), repeats=1
    )


def test_a_runner_is_told_the_time_to_beat_only_while_it_screens():
    runner = TableRunner()
    winner = contest(Runs(runner, Device("none", cards=()))).winner
    assert (winner.tiling, winner.gain, winner.is_faster) == ((1, 0), 100 / 60, True)
    assert [run.to_beat_us for run in runner.asked] == [math.inf, 100, 60, 60, *[math.inf] * 10]
    assert {run.locks for run in runner.asked} == {()}


def test_figures_are_stored_and_a_second_contest_runs_nothing(database_url):
    device = Device("none", cards=())
    with Database() as database:
        outcomes = [contest(Runs(TableRunner(), device, database, stored_under="a")) for _ in "12"]
        stored = {run.tiling["row"]: run for run in read_measurements(database, "a")}
    assert (outcomes[0], device.runs) == (outcomes[1], 14)
    assert (stored[1].figures, stored[2].failure) == ({"half": [30] * 6}, "out of memory")


def test_a_run_holds_every_card_of_its_device(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    runner = TableRunner()
    Runs(runner, Device("0,1", cards=["5", "4"])).run_once((0, 0))
    assert len(runner.asked[0].locks) == 2
    assert sorted(each.stem for each in tmp_path.glob("*.lock")) == [
        "tilefwk-device-4",
        "tilefwk-device-5",
    ]


def test_the_sharers_of_a_key_have_that_key_and_their_own_hashes():
    chance = random.Random(0)
    for _ in range(4):
        sizes = {"m": chance.choice([3072, 3071]), "n": chance.randrange(17, 64), "k": 16384}
        template = template_of({"kind": "matmul", "dtype": chance.choice(["bf16", "fp32"])} | sizes)
        target, (ops, shared) = Target(template.chip, toolchain="50%"), template.sharers()
        op, some = chance.choice(ops), chance.choices(shared, k=3)
        sharers = [op.model_copy(update=each) for each in some]
        hashes = [measurements_hash(each, target) for each in sharers]
        assert measurements_hashes(op, target, some) == hashes
        templates = [template, *(template_for(each, target) for each in sharers)]
        assert len({each.bank_record(each.default_tiling()).key for each in templates}) == 1
