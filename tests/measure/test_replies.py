from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefwk.tuning.device.replies import read_reply
from tilefwk.tuning.device.runner import RunFailedError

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


@pytest.mark.parametrize(
    "reply",
    [
        "time_us: 1.25 ms",
        "time_us=1.25ms, iterations=5",
        "time_us: 1.25 (MS)",
        "time_us: 1.25 ms/launch",
        "time_us: 0.00125 s",
        "time_us: 1250000 nanoseconds",
        "time_us: 1250 \u00b5s",
        "time_us: 1250 us 100 runs",
        "time_us: 1250, 100 runs",
        "time_us: 1250,runs=100",
        "time_us: 1250 s=3 ms=1.25",
        "time_us: 1250 min 1200 max 1300",
        "time_us: 1250.0 ±3",
        "time_us: 1250.0+-3",
        "time_us: 1.25 ± 0.02 ms",
        "time_us: 1.25 (+/- 0.02) ms",
        "time_us: 1.25 ms ± 20 us",
        "time_us: 1250 ± 2.5%",
        "time_us: 1250 (median of 9); correct: 0.999",
        "\x1b[32mtime_us: 1250\x1b[0m\r\n",
        "time_us: 1250\n" + "log\n" * 5000,
        '{"time_us": "1.25 ms", "correct": "true"}',
        '{"time_us": 1.25, "unit": "ms"}',
    ],
    ids=lambda reply: ascii(reply[:40]),
)
def test_a_time_is_read_with_its_unit_and_without_the_fields_after_it(reply, tmp_path):
    assert read_reply(reply, tmp_path).time_us == pytest.approx(1250)


@pytest.mark.parametrize(
    "time",
    [
        *("1,250.0", "2,99", "1.250,5", "1 250", "1\u202f250.5", "1'250", "1:30", "1.2.3", "1/8"),
        *("1.25 e3", "1.25 x 10^3", "1.25e", "1.25k", "1 s 250 ms", "9 cycles", "2 min", "5 ps"),
    ],
)
def test_no_part_of_a_number_is_read_and_no_unit_is_dropped(time, tmp_path):
    for reply in (f"time_us: 950\ntime_us: {time}", {"time_us": time}):
        with pytest.raises(RunFailedError, match=r"two ways|unit"):
            read_reply(reply, tmp_path)


@pytest.mark.parametrize(
    "reply",
    [
        '{"correct": false}\n12.5',
        '{"time_us": 5, "correct": "false"}',
        '{"time_us": 5, "correct": null}',
        '{"correct": false}\n' + "log\n" * 1001 + "time_us: 5",
        '{"correct": false}\n{"time_us": 5, "correct": true}',
        'log\n{\n "correct": false\n}\n5',
        "result {'correct': False}\n5",
        "time_us: 5, correct: no",
        {"time_us": 5, "correct": "False"},
        {"time_us": 5, "correct": np.False_},
    ],
    ids=lambda reply: ascii(reply)[:40],
)
def test_a_reply_can_own_up_to_a_wrong_result(reply, tmp_path):
    with pytest.raises(RunFailedError, match="wrong result"):
        read_reply(reply, tmp_path)


@pytest.mark.parametrize("verdict", ["mismatch", [False], np.array([True, False])], ids=str)
def test_nothing_counts_as_true_just_because_it_is_not_empty(verdict, tmp_path):
    with pytest.raises(RunFailedError, match="not true or false"):
        read_reply({"time_us": 5, "correct": verdict}, tmp_path)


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
