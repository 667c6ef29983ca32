import json
import shutil
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.reference import ROOT, shared
from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_OPS, MAX_WORKLOAD_BYTES
from tilefwk.workload import load, write_workload

MATMUL = "kind: matmul, dtype: bf16, n: 256, k: 512"
EXAMPLE = files("tilefwk") / "examples" / "qwen3-8b.yaml"


@pytest.fixture
def read(tmp_path):
    def read(text, soc=None, encoding="utf-8"):
        path = tmp_path / "workload.txt"
        path.write_bytes(text.encode(encoding))
        return load(path, soc)

    return read


def one_op(fields, soc="910B2"):
    return f"soc: {soc}\nops:\n  - {{{MATMUL}, {fields}}}\n"


def refusal(read, text):
    with pytest.raises(InputError) as caught:
        read(text)
    assert caught.value.file.endswith("workload.txt")
    return caught.value


def test_each_op_knows_its_place(read):
    workload = read(one_op("m: 1") + f"\n  - {{{MATMUL}, m: 2}}\n")
    assert [op.m for op in workload.ops] == [1, 2]
    assert workload.places == ("line 3, ops[0]", "line 5, ops[1]")


def test_the_option_overrides_the_files_chip(read):
    assert read(one_op("m: 1", soc="no such chip"), soc="910B4").soc == "Ascend910B4"


def test_a_platform_file_is_relative_to_the_workload(read, tmp_path):
    source = shared("data/platform/Ascend910B1.ini")
    shutil.copy(source, tmp_path / "mine.ini")
    workload = read(one_op("m: 1", soc="mine.ini,clock_mhz=1650"))
    assert (workload.chip.cube_cores, workload.chip.clock_mhz) == (24, 1650)
    (tmp_path / "elsewhere").mkdir()
    write_workload(workload, tmp_path / "elsewhere" / "copy.yaml")
    assert load(tmp_path / "elsewhere" / "copy.yaml").chip == workload.chip


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk"]
)
def test_encodings_and_crlf_change_nothing(read, encoding):
    text = one_op("m: 1, name: 注意力").replace("\n", "\r\n")
    mark = "\ufeff" if encoding.endswith(("-le", "-be")) else ""
    assert read(mark + text, encoding=encoding).ops[0].name == "注意力"


@pytest.mark.parametrize("name", ["été", "5 µs", "Größe Ω", "投影", "eˣ", "Δw"])
def test_utf8_that_is_also_valid_gbk_stays_utf8(read, name):
    assert read(one_op(f"m: 1, name: {name}")).ops[0].name == name


@pytest.mark.parametrize("name", ["café", "café ", "été à Noël"])
def test_a_file_of_western_windows_is_read(read, name):
    assert read(one_op(f"m: 1, name: '{name}'"), encoding="cp1252").ops[0].name == name


def test_utf16_without_its_mark_is_told_to_be_saved_as_utf8(read):
    with pytest.raises(InputError, match="save the file as UTF-8"):
        read(one_op("m: 1"), encoding="utf-16-le")


def test_json_with_tabs_and_escapes_reads_like_yaml(read):
    op = {"kind": "matmul", "dtype": "bf16", "m": 1, "n": 256, "k": 512, "name": "a\t🚀"}
    text = json.dumps({"soc": "910B2", "ops": [op]}, indent="\t")
    assert read(text).ops == read(one_op('m: 1, name: "a\\t🚀"')).ops


@pytest.mark.parametrize("written", ["1e3", "1.0E+3", "1_000", "1000.0", "0x3e8"])
def test_numbers_with_one_meaning_are_read(read, written):
    assert read(one_op(f"m: {written}")).ops[0].m == 1000


@pytest.mark.parametrize(
    "written", ["010", "1:30", "1.000", "1_0", "no", "true", ".nan", "-1", "1e999", "9" * 5000]
)
def test_doubtful_sizes_are_refused_not_misread(read, written):
    assert refusal(read, one_op(f"m: {written}")).place == "line 3, ops[0].m"


@pytest.mark.parametrize(
    ("written", "name"), [("910_9382", "Ascend910_9382"), ("950", "Ascend950PR_9579")]
)
def test_a_chip_that_looks_like_a_number_is_a_name(read, written, name):
    assert read(one_op("m: 1", soc=written)).soc == name


@pytest.mark.parametrize("name", ["no", "1.10", "010", "2026-01-01"])
def test_names_stay_as_written(read, name):
    assert read(one_op(f"m: 1, name: {name}")).ops[0].name == name


def test_anchors_and_merge_keys_work(read):
    workload = read(
        f"soc: 910B2\nops:\n  - &a {{{MATMUL}, m: 1}}\n  - {{m: 2, <<: *a}}\n"
        "  - {<<: [{m: 3}, *a]}\n  - *a\n"
    )
    assert [op.m for op in workload.ops] == [1, 2, 3, 1]


BLOCK = "soc: 910B2\nops:\n  - kind: matmul\n    dtype: bf16\n    m: 1\n    n: 2\n    k: 3\n"


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        (BLOCK + "    trans_bb: true\n", "line 8, ops[0].trans_bb", "did you mean trans_b"),
        (BLOCK + "    m: 5\n", "line 8", "'m' is repeated from line 5"),
        (BLOCK.replace("ops:", "opps:"), "line 2", "did you mean ops"),
        (BLOCK.replace("matmul", "matmull"), "line 3, ops[0].kind", "did you mean matmul"),
        (BLOCK.replace("    k: 3\n", ""), "line 3, ops[0].k", "required"),
        (BLOCK.replace("910B2", "910B9"), "line 1, soc", "unknown chip"),
        (BLOCK.replace("soc: 910B2\n", ""), "", "--soc"),
        (BLOCK.replace("    m:", "\tm:"), "line 5", "spaces, not tabs"),
        (BLOCK.replace("m: 1", "m: '1'"), "line 5, ops[0].m", "without quotes"),
        (BLOCK.replace("m: 1", "m:\xa01"), "line 5", "no-break"),
        ("// mine\n" + BLOCK, "line 1", "// comment"),
        (BLOCK + "---\nops: []\n", "line 8", "second document"),
        (BLOCK + "    name: \x07\n", "line 8", "control character"),
        (BLOCK + "    name: !!python/object/apply:os.getcwd []\n", "line 8", "tag"),
        ("soc: 910B2\nops: &a [*a]\n", "line 2", "*a"),
        ("soc: 910B2\nops: [3]\n", "line 2, ops[0]", "mapping"),
        ("", "", "empty"),
        ("shape,time\n1,2\n", "", "no format"),
    ],
)
def test_errors_name_the_place_and_the_fix(read, text, place, words):
    error = refusal(read, text)
    assert error.place == place
    assert words in str(error)


def aliases(levels, width):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * width)}]" for n in range(1, levels)]
    return "\n".join(["a0: &a0 [1]", *lines])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: aliases(12, 9), "aliases expand"),
        (lambda: aliases(100, 1), "nested"),
        (lambda: "ops: " + "[" * 100_000, "nest"),
        (lambda: "ops:\n" + "- {kind: matmul}\n" * (MAX_OPS + 1), "100,000"),
        (lambda: "ops: [" + "[]," * 2_000_000 + "]", "values"),
        (lambda: "".join(f"k{n}: 1\n" for n in range(MAX_OPS + 1)), "keys"),
        (lambda: "#" * (MAX_WORKLOAD_BYTES + 1), "larger than"),
    ],
)
def test_input_past_a_limit_is_refused(read, make, words):
    assert words in refusal(read, make()).problem


def test_a_missing_file_and_a_spreadsheet_get_a_message(tmp_path):
    with pytest.raises(InputError, match="check the path"):
        load(tmp_path / "absent.yaml")
    (tmp_path / "book.csv").write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match="save it as CSV"):
        load(tmp_path / "book.csv")


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_the_shipped_example_is_written_and_read_back(tmp_path, suffix):
    workload = load(EXAMPLE, "910B4,clock_mhz=1650")
    write_workload(workload, tmp_path / f"copy.{suffix}")
    copy = load(tmp_path / f"copy.{suffix}")
    assert (copy.chip, copy.ops) == (workload.chip, workload.ops)


def test_pinned_tilings_and_graphs_are_written_and_read_back(read, tmp_path):
    workload = read(
        """
        soc: 910B2
        ops:
          - {kind: vector, op: ReduceSum, dtype: fp32, inputs: [[1000, 8192]], axis: 1,
             tiling: {block_dim: 40}, l2: warm}
          - {kind: sparse_indexer_grad, dtype: bf16, layout: BSND, batch: 1, q_lens: 4096,
             kv_lens: 4096, q_heads: 64, head_dim: 128, topk: 2048, sparse_mode: 3}
          - kind: graph
            inputs: {y: {shape: [64, 1024], dtype: fp16}, n: {shape: [64, 1024], dtype: fp16}}
            nodes: [{name: no, op: Add, inputs: [y, n]}, {name: on, op: Sigmoid, inputs: [no]}]
            outputs: [on]
        """
    )
    write_workload(workload, tmp_path / "copy.yaml")
    assert load(tmp_path / "copy.yaml").ops == workload.ops


def test_the_input_is_never_overwritten(read):
    workload = read(one_op("m: 1"))
    with pytest.raises(InputError, match="the input itself"):
        write_workload(workload, workload.path)


@given(st.text(max_size=20) | st.sampled_from(["1e3", "tRue", "0x1f", "~", "a: b", "<<"]))
def test_any_text_survives_writing(tmp_path, text):
    op = {"kind": "matmul", "dtype": "bf16", "m": 1, "n": 2, "k": 3}
    source = {"soc": "910B2", "ops": [op | {"name": text, "assumed": [text]}]}
    (tmp_path / "in.json").write_text(json.dumps(source))
    write_workload(load(tmp_path / "in.json"), tmp_path / "out.yaml")
    (op,) = load(tmp_path / "out.yaml").ops
    assert (op.name, op.assumed) == (text, (text,))


@given(st.integers(0, len(BLOCK)), st.text("[]{}:,-&*!<|>?'\"#%@\n\t a1", max_size=6))
def test_damaged_yaml_never_gives_a_traceback(read, position, junk):
    try:
        workload = read(BLOCK[:position] + junk + BLOCK[position:])
    except InputError as error:
        assert error.file
    else:
        assert len(workload.places) == len(workload.ops)


@pytest.mark.parametrize(("language", "ops"), [("yaml", 3), ("json", 3)])
def test_the_manuals_examples_load(read, language, ops):
    page = (ROOT / "docs" / "workloads.md").read_text()
    assert len(read(page.split(f"```{language}\n")[1].split("```")[0]).ops) == ops
