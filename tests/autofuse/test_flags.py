import json
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.reference import shared
from tilefwk.autofuse import (
    SETTINGS,
    AutoFuseConfig,
    dfx_flag_string,
    parse_forced_cases,
    read_flags,
)
from tilefwk.base.errors import InputError

FLAGS, DFX = "AUTOFUSE_FLAGS", "AUTOFUSE_DFX_FLAGS"


def described_cases(text):
    try:
        cases = parse_forced_cases(text)
    except InputError:
        return {"error": True}
    groups = {str(c.group): {"case": c.case, "tag": "R" * c.r_variant} for c in cases}
    return {"all_groups": groups["None"]} if "None" in groups else {"per_group": groups}


def test_matches_the_vendors_parser():
    vectors = json.loads(shared("vectors/flags_vectors.json").read_text())
    assert len(vectors["cases"]) == 49
    for case in vectors["cases"]:
        reading = read_flags(case["env"])
        blacklist = reading.values.get("autofuse_enhance_precision_blacklist", "")
        found = {
            "disable_lifting": False,
            **asdict(reading.config),
            **reading.cann_values,
            "enabled_passes": reading.enabled_passes,
            "precision_blacklist": sorted(filter(None, blacklist.split(","))),
        }
        expected = vectors["defaults"] | vectors["other_defaults"]
        expected |= case["config"] | case.get("other", {})
        assert {key: found[key] for key in expected} == expected, case["name"]
        marked = sorted(set(reading.values) & set(vectors["defaults"]))
        assert marked == case["marked_set"], case["name"]
        if "force_tiling_case_parsed" in case:
            parsed = described_cases(reading.config.force_tiling_case)
            assert parsed == case["force_tiling_case_parsed"], case["name"]


@pytest.mark.parametrize(
    ("text", "problem", "corrected"),
    [
        ("--att_ub_threshold=150", "reset to 20", "--att_ub_threshold=100"),
        ("--att_ub_threshold=0.3", "dropped", "--att_ub_threshold=30"),
        ("--att_ub_threshold=50%", "dropped", "--att_ub_threshold=50"),
        ("--att_ub_threshold=50=1", "more than one", "--att_ub_threshold=50"),
        ("-att_ub_threshold=50", "two dashes", "--att_ub_threshold=50"),
        (" --att_ub_threshold=50", "no spaces", "--att_ub_threshold=50"),
        ("--att_ub_treshold=50", "no such key", "--att_ub_threshold=50"),
        ("--att_ub_threshold=1;--att_ub_threshold=2", "later item", "--att_ub_threshold=2"),
        ("--att_profiling", "no value", "--att_profiling=true"),
        ("--att_profiling=True", "reset to false", "--att_profiling=true"),
        ("autofuse_enable_tiling_cache=0", "reset to true", "--autofuse_enable_tiling_cache=false"),
        ("--autofuse_pgo_algo=Pruning", "reset to core_select", "--autofuse_pgo_algo=pruning"),
        ("--force_tiling_case=g0_0,g0_1", "compilation fail", ""),
        ("--max_iter_num=5;--att_profiling=true", "--set", "--att_profiling=true"),
        ("disable_lifting=true", "needs its two dashes", "--disable_lifting=true"),
    ],
)
def test_each_silent_loss_gets_a_warning_with_the_corrected_string(text, problem, corrected):
    reading = read_flags({DFX: text})
    (warning,) = reading.warnings
    assert problem in warning.problem
    assert reading.corrected == {DFX: corrected}
    assert f"use {DFX}=" in str(warning) and corrected in str(warning)


def test_options_joined_by_spaces_are_sorted_into_both_variables():
    reading = read_flags({FLAGS: "--autofuse_enable_pgo=true --autofuse_pgo_algo=pruning"})
    assert reading.config == AutoFuseConfig()
    assert reading.corrected == {
        FLAGS: "--autofuse_enable_pgo=true",
        DFX: "--autofuse_pgo_algo=pruning",
    }
    assert all(text in str(reading.warnings[0]) for text in reading.corrected.values())


def test_the_runners_own_search_for_pruning_is_pointed_out():
    reading = read_flags({DFX: "--autofuse_pgo_algo=pruning --autofuse_pgo_step_max=8"})
    assert "PGO runner" in reading.warnings[-1].problem


def test_an_unknown_pass_is_named():
    reading = read_flags({FLAGS: "--autofuse_enable_pass=reduce,concats"})
    assert reading.enabled_passes == ["reduce"]
    assert reading.corrected == {FLAGS: "--autofuse_enable_pass=reduce,concat"}


def test_golden_is_accepted_though_cann_lacks_it():
    reading = read_flags({DFX: "--autofuse_att_algorithm=Golden"})
    assert reading.config.autofuse_att_algorithm == "Golden"
    assert reading.cann_values == {"autofuse_att_algorithm": "AxesReorder"}
    assert "by CANN" in str(reading.warnings[0])


def test_a_correct_environment_gets_no_warning():
    reading = read_flags({FLAGS: "--enable_autofuse=true;", DFX: "att_ub_threshold=+05"})
    assert (reading.warnings, reading.corrected) == ((), {})


@pytest.mark.parametrize("text", ["R", "-1", "1_r", "1,2", " 1", "g0_1,,", ",", "g_1", "\u0661"])
def test_other_shapes_of_a_tiling_case_are_refused(text):
    with pytest.raises(InputError):
        parse_forced_cases(text)


VALUES = st.sampled_from(["true", "False", "pruning", "0_R", "g0_1", "reduce,x", "", "9" * 5000])
ITEMS = st.tuples(
    st.sampled_from(["--", "--", "--", "", "-", " --"]),
    st.sampled_from(list(SETTINGS)) | st.text(max_size=5),
    st.sampled_from(["=", "=", "=", "", "=="]),
    VALUES | st.integers(-5, 1100).map(str) | st.text(max_size=5),
    st.sampled_from([";", ";", ";", " ", ",", "=;"]),
).map("".join)
STRINGS = st.lists(ITEMS, max_size=5).map("".join) | st.text()


@settings(max_examples=300)
@given(STRINGS, STRINGS)
def test_any_text_is_read_and_its_correction_is_clean(flags, dfx):
    environ = {FLAGS: flags, DFX: dfx}
    reading = read_flags(environ)
    for key, value in reading.values.items():
        setting = SETTINGS[key]
        assert type(value) is type(setting.default)
        assert setting.kind != "integer" or setting.low <= value <= setting.high
    assert read_flags(environ | reading.corrected).warnings == ()


def values_of(setting):
    if setting.key == "force_tiling_case":
        return st.sampled_from(["", "1", "0_R", "g1_0, g0_2_R,"])
    return {
        "switch": st.booleans(),
        "integer": st.integers(setting.low, setting.high),
        "word": st.sampled_from(setting.words[:2] or [""]),
        "text": st.text(st.characters(exclude_characters=";=\0")),
    }[setting.kind]


DFX_VALUES = {key: values_of(s) for key, s in SETTINGS.items() if s.variable == DFX}


@given(st.fixed_dictionaries({}, optional=DFX_VALUES))
def test_a_written_string_reads_back_exactly(chosen):
    reading = read_flags({DFX: dfx_flag_string(chosen)})
    assert reading.warnings == ()
    assert {key: reading.cann_values.get(key, SETTINGS[key].default) for key in chosen} == chosen


@pytest.mark.parametrize(
    "chosen",
    [
        {"autofuse_enable_pgo": True},
        {"max_iter_num": 5},
        {"autofuse_att_algorithm": "Golden"},
        {"force_template_op_name": "a;b"},
        {"att_ub_threshold": 101},
    ],
)
def test_what_cann_could_not_read_back_is_not_written(chosen):
    with pytest.raises(InputError):
        dfx_flag_string(chosen)


def test_a_key_without_its_prefix_is_corrected_and_not_lost():
    reading = read_flags({DFX: "--att_algorithm=HighPerf"})
    assert reading.corrected == {DFX: "--autofuse_att_algorithm=HighPerf"}
