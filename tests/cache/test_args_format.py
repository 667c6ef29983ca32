import json
from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.reference import shared
from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.args_binding import (
    Operand,
    Operator,
    bind,
    bind_launch,
    parse_for_operator,
    slot_bytes,
)
from tilefwk.cache.args_format import AddrType, ArgDesc, parse_args, serialize_args
from tilefwk.cache.args_info import (
    ArgDescInfo,
    ArgDescType,
    HiddenInputSubType,
    deserialize_infos,
    serialize_infos,
)
from tilefwk.cache.launch import LaunchRecord

MATRIX = np.zeros((2, 3))


@pytest.fixture
def vectors():
    return json.loads(shared("vectors/args_format_vectors.json").read_text())


def descs(rows):
    return [ArgDesc(AddrType[kind], *rest) for kind, *rest in rows]


def infos(rows):
    def member(enum, name):
        return next(each for each in enum if each.name.replace("_", "") == name[1:].upper())

    return [
        ArgDescInfo(member(ArgDescType, kind), *middle, member(HiddenInputSubType, hidden))
        for kind, *middle, hidden in rows
    ]


def test_both_layers_read_and_write_as_the_vendors_do(vectors):
    for case in vectors["parse"]:
        assert parse_args(case["input"]) == descs(case["descs"])
        assert serialize_args(descs(case["descs"])) == case["descs_string"]
        public = deserialize_infos(case["input"])
        assert [astuple(i)[:5] for i in public] == [astuple(i)[:5] for i in infos(case["infos"])]
        assert serialize_infos(public) == case["infos_string"]
    for case in vectors["descs_to_string"]:
        assert serialize_args(descs(case["descs"])) == case["string"]
    for case in vectors["infos_to_string"]:
        assert serialize_infos(infos(case["infos"])) == case["string"]


def test_invalid_and_loosely_written_strings_are_refused(vectors):
    for text in vectors["invalid"] + [case["input"] for case in vectors["lenient"]]:
        for read in (parse_args, deserialize_infos):
            with pytest.raises(InputError, match=r"character \d+"):
                read(text)


def test_an_operator_expands_checks_and_sizes_slots(vectors):
    operator = Operator(
        *(
            tuple(Operand(tuple(each["ranks"]), each["kind"] == "dynamic") for each in operands)
            for operands in (vectors["operator"]["inputs"], vectors["operator"]["outputs"])
        )
    )
    for case in vectors["parse_with_operator"]:
        if "error" in case:
            with pytest.raises(InputError, match="character 1"):
                parse_for_operator(case["input"], operator)
            continue
        parsed = parse_for_operator(case["input"], operator)
        assert parsed == descs(case["descs"])
        assert serialize_args(parsed) == case["string"]
        assert sum(slot_bytes(desc, operator) for desc in parsed) == case["args_bytes"]


def test_a_super_kernel_slot_is_one_slot_of_its_sub_operator():
    inner = Operator((Operand((2,)), Operand((1, 1, 1), dynamic=True)), ())
    operator = Operator((), (), {7: inner})
    (desc,) = parse_for_operator("{skn7i1*}", operator)
    assert (serialize_args([desc]), slot_bytes(desc, operator)) == ("{skn7i1*}", 24)
    for text in ("{skn6i0}", "{skn7i*}", "{skn7i2}", "{skn7skn7i0}"):
        with pytest.raises(InputError):
            parse_for_operator(text, operator)


@pytest.mark.parametrize(
    ("text", "character"),
    [("{i0}{nope}", 5), ("{i0} {o0}", 5), ("{t}{i0", 4), ("{t}{#" + "9" * 5000 + "}", 4)],
)
def test_an_error_names_its_position(text, character):
    with pytest.raises(InputError, match=f"character {character}:"):
        parse_args(text)


def test_only_the_right_type_takes_a_value_or_a_sub_type():
    with pytest.raises(InputError):
        ArgDescInfo(ArgDescType.TILING, custom_value=3)
    with pytest.raises(InputError):
        ArgDescInfo(ArgDescType.TILING, hidden_sub_type=HiddenInputSubType.HCOM)


def test_binding_says_what_each_slot_holds():
    binding = bind("{i1*}{i_desc0}{#.32b5}{o*}{ws*}{t}", [MATRIX] * 2, [MATRIX])
    assert [astuple(slot) for slot in binding.slots] == [
        ("input", 1, 0, 8),
        ("input", 0, 8, 48),
        ("custom_value", None, 56, 4),
        ("output", 0, 60, 8),
        ("workspace", None, 68, 128),
        ("tiling", None, 196, 8),
    ]
    assert binding.size_bytes == 204


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{i0*}{o0*}{ws*}{t}", "input 1 has no slot"),
        ("{i*}{ws*}{t}", "output 0 has no slot"),
        ("{i*}{o1*}{ws*}{t}", "no output 1"),
        ("{i*}{o*}{ws*}", "tiling"),
        ("{i*}{o*}{t}", "workspace"),
    ],
)
def test_a_launch_with_an_unbound_or_unknown_argument_is_damaged(text, problem):
    with pytest.raises(DamagedEntryError, match=problem):
        bind_launch(LaunchRecord(0, 1, 64, text, b"1234"), [MATRIX] * 2, [MATRIX])


PIECES = ["i", "o", "ws", "t", "_desc", "_instance", "hi.hcom", "#", ".32b", "skn", "event_addr"]
PIECES += ["*", "0", "1", "99999999999", "-", " ", "{", "}", "\n", "\N{ARABIC-INDIC DIGIT ONE}"]
BODIES = st.lists(st.sampled_from(PIECES), max_size=3).map(lambda parts: f"{{{''.join(parts)}}}")


@settings(max_examples=500)
@given(st.lists(BODIES, max_size=2).map("".join) | st.text(max_size=9))
def test_any_string_is_refused_or_written_back_unchanged(text):
    try:
        assert serialize_args(parse_args(text)) == text
        binding = bind(text, [MATRIX], [])
    except InputError as error:
        assert error.place.startswith("args format")
    else:
        assert binding.size_bytes == sum(slot.size_bytes for slot in binding.slots)
