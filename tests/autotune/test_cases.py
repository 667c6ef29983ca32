"""The reference folder's programs, after kernels and reports from public libraries."""

import os
import runpy
import sys
import tempfile

import pytest

from support import triton_kernels as kernels
from support.reference import shared
from support.triton_kernels import RELEASE, by_rows, exit_code_in_child, tuned

CASES = [
    *("cache_table", "deepcopy", "empty_configs", "host_copies", "lost_write", "partial_sums"),
    *("rounding", "unseen_output", "wrong_first"),
    *["same_binary"] * (RELEASE != "upstream"),
    *["patch_missed"] * (RELEASE == "upstream"),  # the fork's own tuner needs a device
]
# These start processes, and test_rules.py and test_compiler.py hold the same kernels in fewer.
if os.environ.get("TILEFWK_SOAK"):
    CASES += [
        "foreign_winner",
        *["fragile_fit", "npu_script", "plain_jit"] * (RELEASE != "upstream"),
    ]
    CASES += ["grid_limit"] * (RELEASE == "3.2")  # 3.6 loops over the programs of a large grid


@pytest.mark.parametrize("name", CASES)
def test_a_case_exits_with_0(name, tmp_path):
    def run_case():
        sys.argv, tempfile.tempdir = [script], str(tmp_path)
        runpy.run_path(script, run_name="__main__")

    script = str(shared(f"cases/triton/{name}.py"))
    if name == CASES[0]:
        by_rows(tuned(kernels.double, 256, 512))  # every case inherits the imports
    assert exit_code_in_child(run_case) == 0
