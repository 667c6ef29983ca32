import json

import pytest

from tilefwk.base.errors import InputError
from tilefwk.workload import load

HEADER = {"soc": "910B2", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "count": 36}
DECODE = {"q_lens": 1, "kv_lens": [950, 4096]}
MIXED = {"q_lens": [1, 512], "kv_lens": [951, 512], "sparse_mode": 3}
MATMUL = {"kind": "matmul", "dtype": "bf16", "m": 16, "n": 256, "k": 512}


@pytest.fixture
def read(tmp_path):
    def read(*lines, soc=None):
        path = tmp_path / "batches.log"
        texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
        path.write_text("\n".join(texts))
        return load(path, soc)

    return read


def test_equal_batches_merge_and_counts_multiply(read):
    again = {"q_lens": [1, 1], "kv_lens": [950, 4096], "count": 2, "time": "10:15"}
    workload = read(HEADER, DECODE, MIXED, "", again, MATMUL)
    assert [op.count for op in workload.ops] == [108, 36, 1]
    assert workload.ops[0].kv_lens == (950, 4096)
    assert workload.places == ("line 2", "line 3", "line 6")


def test_the_measured_time_is_the_mean_of_the_lines_that_have_one(read):
    lines = [DECODE | {"measured_us": 10.5}, DECODE, DECODE | {"measured_us": 20.5}]
    assert read(HEADER, *lines).ops[0].measured_us == 15.5


def test_whole_ops_need_no_header(read):
    assert read(MATMUL, soc="910B4").ops[0].m == 16
    with pytest.raises(InputError, match="--soc"):
        read(MATMUL)


def test_a_new_header_replaces_the_last(read):
    workload = read(HEADER, DECODE, HEADER | {"q_heads": 64}, DECODE)
    assert [op.q_heads for op in workload.ops] == [32, 64]


def test_a_torn_last_line_is_skipped(read):
    workload = read(HEADER, DECODE, '{"q_lens": 1, "kv_lens": [95')
    assert len(workload.ops) == 1
    assert "line 3" in workload.skipped[0].reason


@pytest.mark.parametrize(
    ("lines", "place", "words"),
    [
        ([HEADER, '{"q_lens": 1, "kv', DECODE], "line 2", "not valid JSON"),
        ([HEADER | {"page_sise": 128}, DECODE], "line 1, page_sise", "did you mean page_size"),
        ([HEADER, {"q_lens": 1, "kv_len": [5]}], "line 2, kv_len", "did you mean kv_lens"),
        ([HEADER, DECODE, {"q_lens": 1}], "line 3, kv_lens", "required"),
        ([HEADER, '{"q_lens": 1, "kv_lens": 5, "kv_lens": 6}'], "line 2", "repeated"),
        ([HEADER, DECODE, HEADER | {"soc": "910B4"}], "line 3", "chip changes"),
        ([HEADER, '{"kv_lens": ' + "[" * 99 + "]" * 99 + "}"], "line 2", "nested"),
        ([HEADER, "[" * 100_000], "line 2", "too deep"),
        ([HEADER, "[1]"], "line 2", "not a JSON object"),
    ],
)
def test_errors_name_the_line(read, lines, place, words):
    with pytest.raises(InputError, match=words) as caught:
        read(*lines)
    assert caught.value.place == place
