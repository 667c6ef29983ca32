import math
import pickle
import threading

import optuna
import pytest
from optuna.samplers import GridSampler, PartialFixedSampler, RandomSampler, TPESampler

import tilefwk
from support.toy_space import ToySpace
from tilefwk.base.errors import InputError
from tilefwk.search.discrete import minimize
from tilefwk.search.kernel import search_tilings
from tilefwk.search.settings import SearchSettings

VALUES = {"x": range(12), "y": [1, 2, 4, 8], "mode": [None, ("fused", 2)]}
RULES = [lambda point: point["x"] % 3 != 1]
MATMUL = {"kind": "matmul", "dtype": "bf16", "m": 256, "n": 512, "k": 1024}

optuna.logging.set_verbosity(optuna.logging.ERROR)
pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def cost(point):
    return (point["x"] - 8) ** 2 + point["y"] + (point["mode"] is None)


def mixed(trial):
    tile = trial.suggest_categorical("tile", [64, 16, 128, 32])
    cores = trial.suggest_int("cores", 2, 48, step=2)
    rate = trial.suggest_float("rate", 1e-4, 1, log=True)
    if trial.suggest_categorical("kind", ["a", "b"]) == "b":
        return 3 + trial.suggest_float("only_in_b", 0, 1)
    return abs(math.log2(tile / 64)) + abs(cores - 30) / 10 + abs(math.log10(rate) + 2)


def own_study(seed=0, **options):
    return optuna.create_study(sampler=tilefwk.SurrogateSampler(seed=seed), **options)


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_our_sampler_drives_a_users_own_study(direction, sign):
    study = own_study(direction=direction)
    study.enqueue_trial({"tile": 16, "cores": 2, "rate": 0.123456, "kind": "a"})
    study.optimize(lambda trial: sign * mixed(trial), n_trials=45)
    assert sign * study.best_value < 0.3  # one random point in 400 is so good


def test_it_learns_from_trials_that_another_sampler_made():
    earlier = optuna.create_study(sampler=RandomSampler(0))
    earlier.optimize(lambda trial: abs(trial.suggest_int("x", 0, 999) - 700), n_trials=20)
    study = own_study()
    study.add_trials(earlier.trials)
    assert abs(study.ask().suggest_int("x", 0, 999) - 700) < 60


def test_it_repeats_no_point_that_failed_or_still_runs_and_can_be_pickled():
    study, met = own_study(), []
    for number in range(12):
        trial = study.ask()
        met.append(trial.suggest_int("x", 0, 11))
        if number % 3 == 0:
            study.tell(trial, met[-1])
        elif number % 3 == 1:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        study.sampler = pickle.loads(pickle.dumps(study.sampler))
    assert sorted(met) == list(range(12))
    assert study.ask().suggest_int("x", 0, 11) in met


def test_it_keeps_to_a_studys_constraints():
    def objective(trial):
        x = trial.suggest_int("x", 0, 200)
        trial.set_constraint("large enough", 150 - x)
        return x

    study = own_study()
    study.optimize(objective, n_trials=30)
    assert study.best_value <= 152


def test_a_search_follows_what_its_study_is_told(monkeypatch):
    def mean_cost():
        return sum(trial.cost for trial in minimize(VALUES, cost, evaluations=25).trials) / 25

    usual, tell = mean_cost(), optuna.Study.tell
    monkeypatch.setattr(
        optuna.Study, "tell", lambda study, trial, value: tell(study, trial, -value)
    )
    assert mean_cost() > 2 * usual


def test_starts_and_known_results_are_the_first_trials():
    class Watcher(RandomSampler):
        def before_trial(self, study, trial):
            self.values = [each.value for each in study.trials[:-1]]

    known, start = {"x": 0, "y": 1, "mode": None}, {"x": 8, "y": 4, "mode": None}
    watcher = Watcher(0)
    minimize(VALUES, cost, evaluations=2, known=[(known, 70)], starts=[start], sampler=watcher)
    assert watcher.values == [70, 5]


@pytest.mark.parametrize("sampler", ["TPE", "random", "NSGA-II", "bruteforce", TPESampler(seed=1)])
def test_any_sampler_times_only_new_legal_points(sampler):
    calls = []
    counted = lambda point: calls.append(tuple(point.values())) or cost(point)  # noqa: E731
    found = minimize(VALUES, counted, constraints=RULES, evaluations=15, sampler=sampler)
    assert len(set(calls)) == len(calls) == found.evaluations == 15
    assert all(x % 3 != 1 for x, *_ in calls)


@pytest.mark.parametrize(
    ("sampler", "evaluations"),
    [
        (lambda: RandomSampler(0), 8),
        (lambda: GridSampler({"x": [1, 2, 3]}), 2),
        (lambda: PartialFixedSampler({"x": 5}, RandomSampler(0)), 1),
        (lambda: PartialFixedSampler({"x": 4}, RandomSampler(0)), 1),  # illegal, so any legal point
    ],
)
def test_a_sampler_that_finds_nothing_new_ends(sampler, evaluations):
    found = minimize({"x": range(12)}, lambda p: p["x"], constraints=RULES, sampler=sampler())
    assert found.evaluations == evaluations


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ("tpee", "did you mean tpe"),
        (TPESampler, "not an Optuna sampler"),
        (GridSampler({"z": [1]}), "cannot sample this space.*x, y, mode"),
    ],
)
def test_a_bad_sampler_is_refused(sampler, message):
    with pytest.raises(InputError, match=message):
        minimize(VALUES, cost, sampler=sampler)


def test_a_sampler_is_recorded_by_its_state():
    class Local(RandomSampler):
        pass

    samplers = [None, "tpe", TPESampler(), TPESampler(seed=1), TPESampler(seed=2), Local()]
    names = [SearchSettings(sampler=sampler).sampler_name for sampler in samplers]
    assert len(set(names)) == len(names)
    again = ["surrogate", "TPESampler", TPESampler(), TPESampler(seed=1)]
    assert [SearchSettings(sampler=sampler).sampler_name for sampler in again] == names[:4]
    samplers[-1].lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be copied"):
        SearchSettings(sampler=samplers[-1])


@pytest.mark.parametrize(
    ("options", "origins"),
    [
        ({}, {"refine"}),
        ({"evaluations": 200}, {"optuna", "refine"}),
        ({"sampler": "random"}, {"optuna", "refine"}),
        ({"trials": 0}, set()),
        ({"trials": 0, "refine": True}, {"refine"}),
        ({"refine": False}, {"optuna"}),
    ],
)
def test_optuna_and_refinement_are_switched_apart(options, origins):
    space = ToySpace()
    found = search_tilings(space, space.time_us, SearchSettings(**options), [space.start])
    trials = sum(trial["origin"] == "optuna" for trial in found.trials)
    counts = {"optuna": trials, "refine": found.evaluations - trials - 1 - space.core_count}
    assert {origin for origin, count in counts.items() if count} == origins


def test_a_new_sampler_searches_again_and_workers_change_nothing(tmp_path):
    workload = tilefwk.make_workload(
        [tilefwk.make_op(**MATMUL | {"m": m}) for m in (64, 256)], "910B2"
    )

    def tune(store, sampler, **options):
        url = f"sqlite:///{tmp_path / store}"
        return tilefwk.tune(
            workload, direct=True, url=url, refine=False, sampler=sampler, **options
        )

    assert tune("a", None).evaluations
    assert tune("a", "random").evaluations
    assert not tune("a", "random").evaluations
    alone, pooled = tune("b", RandomSampler(3)), tune("c", RandomSampler(3), workers=2)
    assert [each.tiling for each in alone.kernels] == [each.tiling for each in pooled.kernels]
    assert not tune("c", RandomSampler(3)).evaluations

    class Local(RandomSampler):
        pass

    with pytest.raises(InputError, match=r"sampler: .*other processes"):
        tune("d", Local(), workers=2)
