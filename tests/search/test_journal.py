import json
from wsgiref.util import setup_testing_defaults

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from support.toy_space import ToySpace
from tilefwk.base.errors import InputError
from tilefwk.search.journal import write_journal
from tilefwk.search.kernel import search_tilings
from tilefwk.search.settings import SearchSettings

FLAGS = [
    {"tiling": {"on": True, "share": 0.5, "shape": [1, 2]}, "time_us": 2.0, "origin": "start"},
    {"tiling": {"on": False, "share": 1}, "time_us": None, "origin": "optuna"},
]


def opened(path):
    return JournalStorage(JournalFileBackend(str(path)))


def test_kept_trials_become_named_studies(tmp_path):
    space, path = ToySpace(), tmp_path / "studies.log"
    trials = search_tilings(space, space.time_us, SearchSettings(), [space.start]).trials
    write_journal(path, {"stale": FLAGS})
    write_journal(path, {"toy": trials, "flags": FLAGS, "empty": []})
    assert optuna.get_all_study_names(opened(path)) == ["toy", "flags", "empty"]
    study = optuna.load_study(study_name="toy", storage=opened(path))
    assert [(each.params, each.value, each.user_attrs["origin"]) for each in study.trials] == [
        (trial["tiling"], trial["time_us"], trial["origin"]) for trial in trials
    ]
    assert list(tmp_path.iterdir()) == [path]


def test_optuna_dashboard_serves_the_journal(tmp_path):
    dashboard = pytest.importorskip("optuna_dashboard")
    write_journal(tmp_path / "studies.log", {"flags": FLAGS})
    request = {"PATH_INFO": "/api/studies/0"}
    setup_testing_defaults(request)
    application = dashboard.wsgi(opened(tmp_path / "studies.log"))
    page = json.loads(b"".join(application(request, lambda *_: None)))
    assert page["name"] == "flags"
    assert [trial["state"] for trial in page["trials"]] == ["Complete", "Fail"]


def test_a_folder_that_is_missing_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="cannot be written"):
        write_journal(tmp_path / "missing" / "studies.log", {})
