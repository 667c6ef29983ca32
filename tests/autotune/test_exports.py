"""Exported settings, in the vendor's compiler and in Triton's interpreter."""

import inspect
import re
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilefwk
from support.triton_kernels import torch, triton
from support.verdicts import kernels_text, module_of, verdict_of
from tilefwk.kinds.target import Target
from tilefwk.report.export.kernels import exported_kernels
from tilefwk.report.export.python_settings import pypto_module, triton_module
from tilefwk.report.listing import list_kernels
from tilefwk.storage.database import Database

PYPTO = SimpleNamespace(
    set_vec_tile_shapes=lambda *sizes: calls.append(sizes),
    set_cube_tile_shapes=lambda *sizes, enable_split_k: calls.append((*sizes, enable_split_k)),
)
calls = []


def vector(op, dtype, rows, cols, **tiling):
    inputs = [[rows, cols], *{"RmsNorm": [[cols]], "Add": [[rows, cols]]}.get(op, [])]
    fields = {
        "kind": "vector",
        "op": op,
        "dtype": dtype,
        "inputs": inputs,
        "tiling": tiling or None,
    }
    return fields | ({"axis": -1} if op == "ReduceSum" else {})


def matmul(dtype="fp16", m=512, n=512, k=768, **tiling):
    fields = {"kind": "matmul", "dtype": dtype, "m": m, "n": n, "k": k}
    return fields | ({"tiling": tiling, "operator": "own"} if tiling else {})


def module_text(writer, fields, soc="910B2"):
    workload = tilefwk.make_workload([tilefwk.make_op(**fields)], soc)
    with Database() as database:
        listed = list_kernels(workload, Target(workload.chip), database)
    return writer(exported_kernels(listed), soc)


def exported(fields, soc="910B2"):
    exec(module_text(triton_module, fields, soc), names := {})
    return names["KERNELS"][0]


def numbers_agree(kernel, blocks, fields):
    """On a few rows, since the interpreter is slow."""
    if kernel.__name__ == "matmul":
        a, b, out = torch.randn(40, 300), torch.randn(300, 50), torch.zeros(40, 50)
        kernel[(2,)](a, b, out, 40, 50, 300, **blocks)
        return torch.allclose(out, a @ b, atol=1e-3)
    x = torch.randn(3, cols := fields["inputs"][0][1])
    given, wanted = {
        "add": ([x, x], 2 * x),
        "softmax": ([x], x.softmax(1)),
        "rms_norm": ([x, torch.ones(cols)], torch.nn.functional.rms_norm(x, (cols,), eps=1e-6)),
        "row_sum": ([x], x.sum(1)),
    }[kernel.__name__]
    out, sizes = torch.zeros_like(wanted), [x.numel()] if "BLOCK_SIZE" in blocks else x.shape
    kernel[(2,)](*given, out, *sizes, **blocks)
    return torch.allclose(out, wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "soc", "fields"),
    [
        ("rms_norm", "910B2", vector("RmsNorm", "fp32", 4096, 4096, tile_rows=1, tile_cols=2048)),
        ("rms_norm", "910B2", vector("RmsNorm", "bf16", 4096, 5120)),
        ("row_sum", "910B2", vector("ReduceSum", "fp32", 4096, 4096, tile_rows=5, tile_cols=4096)),
        ("row_sum", "910B2", vector("ReduceSum", "fp32", 8, 82432, tile_cols=20608, spread=1)),
        ("softmax", "950PR_9589", vector("Softmax", "fp16", 4096, 250, tile_rows=64)),
        ("add", "910B2", vector("Add", "bf16", 4096, 3000)),
        ("matmul", "910B2", matmul(m=64, n=256, k=16384, split_k=4)),
        ("matmul", "950PR_9589", matmul(base_m=256, base_n=256, base_k=64)),
    ],
)
def test_a_config_fits_as_asked_and_gives_the_right_numbers(name, soc, fields, tmp_path):
    kernel = getattr(module_of(kernels_text(), tmp_path / "usual.py"), name)
    blocks = dict(exported(fields, soc)["config"].kwargs)
    options = {"multibuffer": blocks.pop("multibuffer"), "timeout": 600}
    verdict = verdict_of(kernel, fields["dtype"], blocks, soc, **options)
    assert (verdict.verdict, verdict.dropped) == ("fits", [])
    blocks |= {"BLOCK_ROWS": 2} if name == "softmax" else {}  # its maximum is interpreted slowly
    assert numbers_agree(kernel, blocks, fields)


@given(
    st.sampled_from(["Softmax", "RmsNorm", "ReduceSum", "Add"]),
    st.sampled_from(["fp16", "fp32"]),
    st.integers(1, 5000),
    st.integers(2, 40_000),
)
def test_blocks_are_powers_of_two_and_a_short_one_is_never_silent(op, dtype, rows, cols):
    entry = exported(vector(op, dtype, rows, cols))
    if entry["config"] is None:
        assert (op in ("Softmax", "RmsNorm"), cols > 4096) == (True, True)
        assert "whole reduced axis" in entry["note"]
        return
    blocks = {name: size for name, size in entry["config"].kwargs.items() if "BLOCK" in name}
    assert all(size == triton.next_power_of_2(size) for size in blocks.values())
    if blocks.get("BLOCK_COLS", cols) < cols:
        assert (op, "must step along" in entry["note"]) == ("ReduceSum", True)


def test_a_products_depth_is_that_in_l1_and_a_split_is_told_apart():
    tiles = {"base_m": 128, "base_n": 128, "base_k": 64, "step_ka": 4, "step_kb": 1}
    entry = exported(matmul(split_k=2, cores=24, **tiles))
    assert entry["config"].kwargs.keys() == {"BLOCK_M", "BLOCK_N", "BLOCK_K", "multibuffer"}
    assert (entry["config"].kwargs["BLOCK_K"], entry["split_k"]) == (256, 2)
    entry = exported(vector("ReduceSum", "fp32", 8, 82432, tile_cols=20608, spread=1))
    assert (entry["spread"], "among cores" in entry["note"]) == (1, True)


def test_pypto_settings_are_what_its_passes_take(tmp_path, monkeypatch):
    def sizes(fields):
        (path := tmp_path / f"tiles_{len(calls)}.py").touch()
        function = module_of(module_text(pypto_module, fields), path).KERNELS[0]["set_tiles"]
        assert re.match(r"def \w+\(\):\n    return pypto", inspect.getsource(function))
        return function() or calls[-1]

    monkeypatch.setitem(sys.modules, "pypto", PYPTO)
    assert len(sizes(vector("Add", "fp16", 4096, 3000))) == 2
    rows, cols = sizes(vector("ReduceSum", "fp32", 8, 82432, tile_cols=20608, spread=1))
    assert 12 * rows * cols <= 192 * 1024
    tiles = {"base_m": 128, "base_n": 256, "base_k": 64, "step_kb": 1, "split_k": 2, "cores": 16}
    assert sizes(matmul(step_ka=4, **tiles))[1::2] == ([64, 256], False)
    assert sizes(matmul(step_ka=8, **tiles) | {"out_dtype": "fp32"})[1::2] == ([64, 512, 64], True)
