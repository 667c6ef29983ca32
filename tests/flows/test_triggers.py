"""Our firing times, which must be those at which Prefect fires."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefwk.base.errors import InputError
from tilefwk.schedules.triggers import parse_trigger

NOW = datetime(2030, 1, 15, 12, 0, 30, tzinfo=UTC).timestamp()


def cron_field(lowest, highest):
    number = st.integers(lowest, highest)
    span = st.tuples(number, number).map(lambda ends: "{}-{}".format(*sorted(ends)))
    stepped = st.tuples(st.just("*") | span, st.integers(1, 7)).map(lambda p: "{}/{}".format(*p))
    return st.just("*") | st.lists(number.map(str) | span | stepped, min_size=1, max_size=2).map(
        ",".join
    )


@given(
    st.tuples(*(cron_field(*ends) for ends in [(0, 59), (0, 23), (1, 28), (1, 12), (0, 6)])),
    st.sampled_from(["UTC", "Asia/Shanghai"]),
)
def test_cron_fires_when_prefects_parser_says(home, monkeypatch, fields, zone):
    monkeypatch.setenv("PREFECT_HOME", str(home))
    from prefect._vendor.croniter import croniter

    cron = parse_trigger(" ".join(fields), None, zone, NOW)
    start = datetime.fromtimestamp(NOW, ZoneInfo(zone))
    theirs, moment = croniter(cron.text, start, day_or=cron.either_day_matches), NOW
    for _ in range(5):
        moment = cron.next_after(moment)
        assert moment == theirs.get_next(float)


def test_an_interval_counts_from_when_it_was_added():
    interval = parse_trigger(None, "90m", None, NOW)
    assert str(interval) == "every 90m"
    assert interval.next_after(NOW) == NOW + 5400
    assert interval.next_after(NOW + 6000) == NOW + 10800


@pytest.mark.parametrize(
    ("cron", "every", "zone", "said"),
    [
        ("nightly", None, None, "five fields"),
        ("* * * * * *", None, None, "five fields"),
        ("61 * * * *", None, None, "bad minute"),
        ("*/0 * * * *", None, None, "bad minute"),
        ("0 0 30 2 *", None, None, "not valid"),
        ("0 0 L * *", None, None, "not a number"),
        ("0 0 * * *", None, "Asia/Shanghi", "Asia/Shanghai"),
        ("0 0 * * *", None, "../zone", "unknown time zone"),
        ("0 0 * * *", "1h", None, "one trigger"),
        (None, None, None, "one trigger"),
        (None, "1h", "UTC", "no time zone"),
        (None, "0s", None, "5s to 90d"),
        (None, "soon", None, "not a duration"),
    ],
)
def test_a_bad_trigger_says_what_is_wrong(cron, every, zone, said):
    with pytest.raises(InputError, match=said):
        parse_trigger(cron, every, zone, NOW)
