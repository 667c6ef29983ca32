from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefwk.measure.command import RunFailedError
from tilefwk.measure.replies import read_reply

HEADER = "Op Name,Op Type,Task Duration(us),Block Dim,Current Freq,Rated Freq\n"


@pytest.mark.parametrize(
    "reply",
    [
        "compiling 3 files\n12.5\n\n",
        "time_us: 99\nrun 2, time_us: 12.5\ndone",
        "time_us=1.25e1us",
        'log\n{"time_us": 12.5, "correct": true}\nbye',
        '{\n "time_us": 12.5\n}',
        12.5,
        {"time_us": 12.5},
    ],
)
def test_a_time_is_read_in_each_form(reply, tmp_path):
    assert read_reply(reply, tmp_path).time_us == 12.5


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "nan",
        "-3",
        "0",
        "inf",
        "1e300",
        "12\ndone",
        "time_us: fast",
        "[" * 9000,
        None,
        True,
        [1],
    ],
    ids=lambda reply: str(reply)[:12],
)
def test_garbage_is_a_failure(reply, tmp_path):
    with pytest.raises(RunFailedError):
        read_reply(reply, tmp_path)


def test_a_reply_can_own_up_to_a_wrong_result(tmp_path):
    with pytest.raises(RunFailedError, match="wrong result"):
        read_reply('{"correct": false}\n12.5', tmp_path)


@given(st.text() | st.text('0123456789.-e\n{}":time_us '))
def test_any_text_gives_a_positive_time_or_a_failure(tmp_path, text):
    with suppress(RunFailedError):
        assert 0 < read_reply(text, tmp_path).time_us < 1e10


def test_msprof_tables_give_the_median_launch_and_outrank_printed_times(tmp_path):
    for index, duration in enumerate(["10.0", "90.0", "11.0", "N/A"]):
        folder = tmp_path / "OPPROF_1" / "add" / str(index)
        folder.mkdir(parents=True)
        row = f"add,vector,{duration},40,1650,1650\n"
        (folder / f"OpBasicInfo_{index}.csv").write_text(HEADER.upper() + row)
    reading = read_reply("time_us: 500", tmp_path)
    assert (reading.time_us, reading.warning) == (11.0, "")


def test_an_msprof_table_without_durations_is_a_failure(tmp_path):
    (tmp_path / "OpBasicInfo.csv").write_text(HEADER + "add,vector,NA,40,NA,NA\n")
    with pytest.raises(RunFailedError, match="no Task Duration"):
        read_reply("", tmp_path)
