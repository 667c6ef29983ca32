import json

import pytest

from tilefwk.base.errors import InputError
from tilefwk.split.cases import split_lines


def line(cores=24, ratio=2, tiles=None, **base):
    base_info = {"b_size": 1, "n2_size": 1, "g_size": 1, "s1_size": 1, "s2_size": 1024} | base
    split_param = {"m_base_size": 512, "s2_base_size": 512} | (tiles or {})
    fields = {"core_num": cores, "vec_cube_ratio": ratio}
    return json.dumps(fields | {"base_info": base_info, "split_param": split_param})


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (line(tiles={"m_base_size": 0}), "split_param, m_base_size"),
        (line(tiles={"s2_base_size": 0}), "s2_base_size"),
        (line(tiles={"gs1_base_size_of_fd": 0}), "gs1_base_size_of_fd"),
        (line(ratio=0), "vec_cube_ratio"),
        (line(cores=0, s2_size=0), "core_num"),
        (line(cores=True), "core_num"),
        (line(b_size=3, actual_seq_s2_size=[5, 6]), "base_info, actual_seq_s2_size"),
        (line(b_size=2, actual_seq_s1_size=[9, 1], is_accum_seq_s1=True), "actual_seq_s1_size[1]"),
        (line(actual_seq_s2_size=[-4]), "actual_seq_s2_size[0]"),
        (line(actual_seq_s2_size=7), "not a list"),
        (line(n2_size=1.5), "n2_size"),
        (line(is_s1g="no"), "is_s1g"),
        (line(gsize=2), "did you mean g_size"),
        (line(s1_size=2**31, g_size=128), "rows of queries"),
        (line(n2_size=2**31, s2_size=2**31, s1_size=2**20), "too many"),
        ('{"core_num": 24}', "vec_cube_ratio: missing"),
        ("[1]", "not a JSON object"),
        ("{oops", "not JSON"),
        ("[" * 100_000, "not JSON"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_lines_name_the_file_the_line_and_the_field(tmp_path, text, named):
    path = tmp_path / "cases.jsonl"
    path.write_text(f"{line()}\n\n{text}\n")
    with pytest.raises(InputError) as caught:
        list(split_lines(path))
    assert str(caught.value).startswith(f"{path}, line 3")
    assert named in str(caught.value)


@pytest.mark.parametrize("content", [None, b"", b"\xff\xfe\x00"])
def test_missing_empty_and_binary_files_are_refused(tmp_path, content):
    path = tmp_path / "cases.jsonl"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=r"cases\.jsonl"):
        list(split_lines(path))


def test_a_file_cannot_be_split_on_times_that_it_does_not_hold(tmp_path):
    with pytest.raises(InputError, match="vendor, optimal"):
        list(split_lines(tmp_path / "cases.jsonl", "timed"))
