import csv
import io
import json
import shutil
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilefwk
from support.cli import ADD, ATTENTION, MATMUL, run, write_ops
from tilefwk.base.errors import InputError, MissError
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.target import Target
from tilefwk.report.export.python_settings import pypto_setting
from tilefwk.serving.plans.kernel import untuned_plan

CHIP = find_chip("910B2")
UNTUNED = MATMUL | {"dtype": "fp32", "name": "new"}
PYPTO = SimpleNamespace(
    set_vec_tile_shapes=lambda *sizes: sizes,
    set_cube_tile_shapes=lambda m, k, n, enable_split_k: (m, k, n),
)
PRINTER = r"""
#include <cstdio>
#include "tilings.h"
#include "tilings.h"
static void Hex(const void* bytes, std::size_t count) {
  for (std::size_t at = 0; at < count; ++at) printf("%02x", ((const unsigned char*)bytes)[at]);
}
int main() {
  for (const tilefwk::Kernel& kernel : tilefwk::kKernels) {
    Hex(kernel.name, std::strlen(kernel.name));
    printf(" %s %d ", kernel.timing, tilefwk::FindKernel(kernel.name) == &kernel);
    Hex(kernel.tiling_data, kernel.tiling_data_bytes);
    printf("\n");
  }
  printf("%d\n", (int)tilefwk::FindParameter(tilefwk::kKernels[1], "base_m")->value);
}
"""


def entries_of(text):
    entries = [entry for bucket in json.loads(text)["buckets"] for entry in bucket["entries"]]
    return sorted(entries, key=lambda entry: entry["index"])


def kernels_of(module_text, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypto", PYPTO)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(Config=dict))
    names = {}
    exec(module_text, names)
    return names["KERNELS"]


@pytest.fixture
def partly_tuned(tuned, tmp_path):
    return write_ops(tmp_path, [*json.loads(tuned[0].read_text())["ops"], UNTUNED])


def test_the_table_finds_a_shape_by_bucket_and_says_what_that_guarantees(command, tuned):
    path, report = tuned
    table = json.loads(command("export", path, "--format", "json"))
    assert (table["soc"], table["timing"]) == ("Ascend910B2", "simulated")
    assert "may be illegal" in " ".join(table["guarantee"])
    bucket = next(each for each in table["buckets"] if each["match"]["kind"] == "matmul")
    sizes = {"m": [129, 256], "n": [257, 512], "k": [513, 1024], "products": [0, 1]}
    assert bucket["sizes"] == sizes
    assert table["size_meanings"]["matmul"].keys() == sizes.keys()
    (entry,) = bucket["entries"]
    served = tilefwk.open_cache(read_only=True).lookup(tilefwk.make_op(**entry["op"]), "910B2")
    assert bytes.fromhex(entry["tiling_data_hex"]) == served.launch.tiling_data
    assert (entry["tiling"], entry["status"]) == (report.kernels[1].tiling, "tuned")


def test_the_header_compiles_and_gives_back_names_and_bytes(command, partly_tuned, tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    command("export", partly_tuned, "--format", "header", "-o", tmp_path / "tilings.h")
    (tmp_path / "main.cpp").write_text(PRINTER)
    strictly = ["-std=c++11", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run(["g++", *strictly, "main.cpp", "-o", "main"], cwd=tmp_path, check=True)
    *lines, base_m = subprocess.check_output([tmp_path / "main"], text=True).splitlines()
    entries = entries_of(command("export", partly_tuned))
    assert lines == [
        f"{e['name'].encode().hex()} simulated {int(e['name'] != 'new')} {e['tiling_data_hex']}"
        for e in entries
    ]
    assert int(base_m) == entries[1]["tiling"]["base_m"]


def test_the_flags_file_sets_the_string_that_tune_found(command, tuned, tmp_path):
    path, report = tuned
    command("export", path, "--format", "flags", "-o", tmp_path / "flags.sh")
    script = ". ./flags.sh && printenv AUTOFUSE_DFX_FLAGS"
    printed = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True)
    assert printed == report.autofuse_dfx_flags + "\n"
    assert "simulated" in (tmp_path / "flags.sh").read_text()


def test_raw_bytes_and_the_autofuse_record_hold_the_same_words(command, tuned, tmp_path):
    path, report = tuned
    done = run("export", path, "--format", "raw", "--kernel", 2, "-o", tmp_path / "tiling.bin")
    assert "simulated" in done.stderr
    data = (tmp_path / "tiling.bin").read_bytes()
    assert struct.unpack_from("<I", data, 136) == (report.kernels[2].tiling["m_base_size"],)
    layout = ",".join(str(word) for (word,) in struct.iter_unpack("<I", data))
    options = ("--format", "autofuse", "--kernel", 2, "--layout", layout)
    final, record = command("export", path, *options).splitlines()
    words, time_ns = record.split(" # ")
    assert (final, data) == ("1", b"".join(struct.pack("<i", int(w)) for w in words.split()))
    assert float(time_ns) == pytest.approx(1000 * report.kernels[2].time_us, rel=1e-5)


def test_the_user_gives_the_layout_of_a_generated_struct(command, tuned, tmp_path):
    path, report = tuned
    arguments = ("export", path, "--format", "autofuse", "--kernel", 0)
    record = command(*arguments, "--layout", "block_dim, 0,tile_cols,4294967295").splitlines()[1]
    tiling = report.kernels[0].tiling
    assert record.startswith(f"{tiling['block_dim']} 0 {tiling['tile_cols']} -1 # ")
    folder = tmp_path / "configs"
    for lacking in (arguments, (*arguments[:4], "-o", folder), (*arguments, "--layout", "WORDS")):
        with pytest.raises(InputError, match="generated code"):
            command(*lacking)
    assert not folder.exists()


def test_python_settings_run_and_say_which_kind_has_none(command, tuned, monkeypatch, caplog):
    path, report = tuned
    tiling = report.kernels[1].tiling
    pypto = kernels_of(command("export", path, "--format", "pypto"), monkeypatch)
    assert [each["name"] for each in pypto[:3]] == [each.name for each in report.kernels[:3]]
    assert [sizes[0] for sizes in pypto[1]["set_tiles"]()] == [tiling[f"base_{a}"] for a in "mkn"]
    triton = kernels_of(command("export", path, "--format", "triton"), monkeypatch)
    assert 1 / 2 < triton[1]["config"]["BLOCK_N"] / tiling["base_n"] < 2  # the nearest power of two
    assert triton[0]["config"]["multibuffer"] is (report.kernels[0].tiling["buffers"] == 2)
    assert (pypto[2]["set_tiles"], triton[2]["config"]) == (None, None)
    assert "no PyPTO form" in pypto[2]["note"]
    assert "no Triton form" in caplog.text


def pypto_sizes(**fields):
    plan = untuned_plan(tilefwk.make_op(**fields), Target(CHIP))
    return eval(pypto_setting(plan).code, {"pypto": PYPTO})


@given(
    st.sampled_from([("int8", 1), ("fp16", 2), ("fp32", 4)]),
    *[st.integers(1, 5000)] * 3,
    st.booleans(),
)
def test_cube_tiles_obey_pypto(dtype, m, n, k, trans_b):
    name, size = dtype
    sizes = pypto_sizes(kind="matmul", dtype=name, m=m, n=n, k=k, trans_b=trans_b)
    for l0, *in_l1 in sizes:
        assert {l1 % l0 for l1 in in_l1} == {l0 % 16} == {l0 * size % 32} == {0}
    (m0, m1), (k0, *depths), (n0, n1) = sizes
    assert m0 * k0 * size <= CHIP.l0a_bytes
    assert n0 * k0 * size <= CHIP.l0b_bytes
    assert m0 * n0 * 4 <= CHIP.l0c_bytes
    assert (m1 * depths[0] + n1 * depths[-1]) * size <= CHIP.l1_bytes


@given(
    st.sampled_from(["Sigmoid", "Softmax"]), st.lists(st.integers(1, 900), min_size=1, max_size=3)
)
def test_vector_tiles_obey_pypto(op, shape):
    sizes = pypto_sizes(kind="vector", op=op, dtype="fp16", inputs=[shape])
    assert len(sizes) == len(shape)
    assert min(sizes) > 0
    assert sizes[-1] * 2 % 32 == 0


def test_no_cell_of_the_csv_is_a_formula(command, tuned):
    path, report = tuned
    rows = list(csv.DictReader(io.StringIO(command("export", path, "--format", "csv"))))
    assert rows[0]["name"] == "'" + report.kernels[0].name
    assert [row["timing"] for row in rows] == ["simulated"] * 5
    for cell in (cell for row in rows for cell in row.values()):
        assert cell.isprintable()
        assert not cell.lstrip().startswith(("=", "+", "-", "@"))


def test_untuned_kernels_are_marked_or_refused(command, partly_tuned, caplog):
    statuses = [entry["status"] for entry in entries_of(command("export", partly_tuned))]
    assert statuses == ["tuned"] * 5 + ["untuned"]
    assert "1 of 6 kernels were never tuned (new)" in caplog.text
    for form in ("csv", "pypto", "triton"):
        assert "untuned" in command("export", partly_tuned, "--format", form).rpartition("new")[2]
    with pytest.raises(MissError):
        command("export", partly_tuned, "--strict")
    for form in (["raw"], ["autofuse", "--layout", "0"], ["json"]):
        with pytest.raises(InputError, match="never tuned"):
            command("export", partly_tuned, "--format", *form, "--kernel", "new")


def test_measured_results_say_so(command, measured, monkeypatch):
    table = command("export", measured)
    assert [(e["timing"], e["time_us"]) for e in entries_of(table)] == [("measured", 50)] * 2
    assert json.loads(table)["buckets"][1]["sizes"] == {"length": [4097, 8192]}
    triton = kernels_of(command("export", measured, "--format", "triton"), monkeypatch)
    assert triton[1]["config"] == {"order": "rows", "tile": 1024}
    assert "Times are measured" in command("export", measured, "--format", "header")


@pytest.mark.parametrize(
    ("ops", "arguments", "message"),
    [
        ([ADD], ["--format", "hedaer"], "did you mean header"),
        ([ADD], ["--layout", "1"], "has no struct"),
        ([ADD], ["--format", "raw", "--layout", "tile_col"], "did you mean tile_cols"),
        ([ADD], ["--format", "raw", "--layout", str(2**32)], "32 bits"),
        ([ADD], ["--format", "flags", "--kernel", "0"], "every kernel"),
        ([ADD], ["--format", "flags"], "no flags were tuned"),
        ([ADD], ["-o", "/no/such/folder/table.json"], "cannot be written"),
        ([MATMUL], ["--format", "flags"], "act on no kernel"),
        ([ADD, MATMUL], ["--format", "raw"], "--kernel 0"),
        ([ATTENTION], ["--format", "pypto"], "no PyPTO form"),
    ],
)
def test_what_cannot_be_exported_is_refused(command, tuned, tmp_path, ops, arguments, message):
    with pytest.raises(InputError, match=message):
        command("export", write_ops(tmp_path, ops), *arguments)
