"""What people pass to the public functions on a first try."""

import numpy as np
import pytest

import tilefwk
from support.cli import MATMUL


@pytest.mark.parametrize("name", ["estimate", "replay", "tune", "fit_calibration"])
def test_a_path_in_place_of_a_workload_is_told_to_be_loaded(name):
    with pytest.raises(tilefwk.InputError, match=r"tilefwk\.load"):
        getattr(tilefwk, name)("kernel_details.csv")


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("float16")])
def test_a_numpy_type_is_a_dtype(dtype):
    assert tilefwk.make_op(**MATMUL | {"dtype": dtype}).dtype == ("fp16", "fp16")


def test_a_script_in_this_folder_is_told_its_prefix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "launch.sh").touch(mode=0o755)
    workload = tilefwk.make_workload([tilefwk.make_op(**MATMUL)], "910B2")
    with pytest.raises(tilefwk.InputError, match=r"write \./launch\.sh"):
        tilefwk.tune(workload, measure="launch.sh", direct=True)


@pytest.mark.parametrize("wrong", [{"op": {"kind": "matmul"}}, {"soc": None}], ids=["op", "soc"])
def test_lookup_says_what_it_takes(wrong):
    op = tilefwk.make_op(kind="matmul", dtype="bf16", m=16, n=16, k=16)
    with tilefwk.open_cache() as cache, pytest.raises(tilefwk.InputError, match="make_op"):
        cache.lookup(**{"op": op, "soc": "910B2"} | wrong)
