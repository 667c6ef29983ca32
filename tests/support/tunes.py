"""Tunes that take a while, their progress in the store, and their winners."""

import tilefwk
from support.cli import MATMUL
from tilefwk.storage.database import Database
from tilefwk.storage.runs import read_runs


def matmuls(count, n=384):
    return [MATMUL | {"m": 200 + 16 * index, "n": n} for index in range(count)]


def newest_run(*conditions):
    with Database(read_only=True) as database:
        return next(iter(read_runs(database, *conditions, most=1)), None)


def is_searching(command):
    """Whether this command's run has stored a kernel."""
    run = newest_run()
    return run and run.process_id == command.process.pid and run.kernels_searched


def winners(report):
    return [(each["hash"], each["tiling"], each["time_us"]) for each in report["kernels"]]


def winners_here(path, folder):
    """Of a direct run in this process, on an empty store."""
    url = f"sqlite:///{folder}/direct.db"
    return winners(tilefwk.tune(tilefwk.load(path), direct=True, url=url).to_json())
