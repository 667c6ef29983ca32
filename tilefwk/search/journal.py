"""Kept trials as Optuna studies, in a journal file that optuna-dashboard opens."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from tilefwk.base.files import output_file
from tilefwk.search.study import create_study


def write_journal(path: Path, studies: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """Replace `path` with a study for each name, from records like `SearchResult.trials`.

    A record has `tiling` and `time_us`; its other fields become the trial's user attributes.
    """
    with output_file(path) as file, tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "journal")
        storage = JournalStorage(JournalFileBackend(os.fspath(draft)))
        for name, records in studies.items():
            study = create_study(name, storage=storage)
            distributions = _distributions([record["tiling"] for record in records])
            study.add_trials(_as_trial(record, distributions) for record in records)
        file.write(draft.read_bytes())


def _distributions(tilings: Sequence[Mapping[str, Any]]) -> dict[str, BaseDistribution]:
    distributions: dict[str, BaseDistribution] = {}
    for name in dict.fromkeys(name for tiling in tilings for name in tiling):
        values = [_scalar(tiling[name]) for tiling in tilings if name in tiling]
        if all(type(value) is int for value in values):
            distributions[name] = IntDistribution(min(values), max(values))
        else:
            distributions[name] = CategoricalDistribution(list(dict.fromkeys(values)))
    return distributions


def _scalar(value: object) -> Any:
    """Optuna stores no other types."""
    return value if value is None or isinstance(value, int | float | str) else str(value)


def _as_trial(record: Mapping[str, Any], distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    return optuna.create_trial(
        state=TrialState.FAIL if record["time_us"] is None else TrialState.COMPLETE,
        value=record["time_us"],
        params={name: _scalar(value) for name, value in record["tiling"].items()},
        distributions={name: distributions[name] for name in record["tiling"]},
        user_attrs={key: record[key] for key in record if key not in ("tiling", "time_us")},
    )
