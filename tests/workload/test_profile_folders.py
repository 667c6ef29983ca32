"""A folder gives its one run, once, and never drops another without a word."""

import pytest

from support.profiles import csv_text, step
from tilefwk.base.errors import InputError
from tilefwk.workload import load

DETAILS = "ASCEND_PROFILER_OUTPUT/kernel_details.csv"
SUMMARY = "PROF_1/mindstudio_profiler_output/op_summary_1.csv"


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(csv_text(step()))
    return root


@pytest.mark.parametrize(
    "names",
    [
        ("first/kernel_details.csv", "second/op_summary_1.csv"),
        ("kernel_details.csv", "a/b/c/d/e/f/g/h/kernel_details.csv"),
        ("kernel_details.csv", "older/op_summary_1.csv"),
        ("kernel_details.csv", "old_Kernel_Details.CSV"),
        (f"run0/{DETAILS}", f"run0/{SUMMARY}", f"run1/{SUMMARY}"),
        (f"rank1/{DETAILS}", "other/ASCEND_PROFILER_OUTPUT/ascend_pytorch_profiler_1.db"),
        (DETAILS, SUMMARY, "PROF_2/msprof_2.db"),
    ],
)
def test_two_runs_are_refused(tmp_path, names):
    with pytest.raises(
        InputError, match="the folder holds 2 profiles that are not the ranks of one"
    ):
        load(folder_of(tmp_path, *names), "910B2")


def test_one_run_in_every_form_is_read_once(tmp_path, caplog):
    databases = ("ASCEND_PROFILER_OUTPUT/ascend_pytorch_profiler_0.db", "PROF_1/msprof_1.db")
    run = tmp_path / "a/b/c/d/e/f/run"
    folder_of(run, DETAILS, SUMMARY, *databases, "._kernel_details.csv")
    (tmp_path / "latest").symlink_to(run)
    (run / "loop").symlink_to(tmp_path)
    assert load(tmp_path, "910B2").ops == load(run / DETAILS, "910B2").ops
    assert not caplog.text


def test_forms_that_the_profiler_did_not_put_together_are_named(tmp_path, caplog):
    load(folder_of(tmp_path, "kernel_details.csv", "op_summary_7.csv"), "910B2")
    assert "op_summary_7.csv is left out" in caplog.text
