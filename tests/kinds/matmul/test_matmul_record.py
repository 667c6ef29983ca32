import pytest

from tilefwk.base.errors import InputError
from tilefwk.kinds.registry import parse_op

PLAIN = {"kind": "matmul", "dtype": "bf16", "m": 8, "n": 16, "k": 32}


def test_equal_problems_have_one_identity():
    spelt_out = {
        "dtype": ["DT_BF16", "torch.bfloat16"],
        "out_dtype": "bfloat16",
        "batch": 1,
        "shared": "B",
        "weight_format": "FORMAT_ND",
    }
    assert parse_op(PLAIN | spelt_out) == parse_op(PLAIN)
    assert hash(parse_op(PLAIN | spelt_out)) == hash(parse_op(PLAIN))


def test_tokens_per_expert_give_m():
    assert (
        parse_op({"kind": "matmul", "dtype": "int8", "group_tokens": [3, 0, 4], "n": 8, "k": 8}).m
        == 7
    )


def test_neighbours_differ_in_size_but_not_in_being_grouped():
    plain, larger = parse_op(PLAIN), parse_op(PLAIN | {"m": 9, "batch": 2})
    grouped, rerouted = (parse_op(PLAIN | {"group_tokens": each}) for each in ([8, 0], [2, 3, 3]))
    assert plain.family() == larger.family() != grouped.family() == rerouted.family()


@pytest.mark.parametrize(
    ("change", "place", "words"),
    [
        ({"m": -1}, "m", "greater than or equal to 0"),
        ({"m": None}, "m", "required"),
        ({"n": 2**31}, "n", "less than or equal"),
        ({"k": 1.5}, "k", "integer"),
        ({"m": 2**30, "n": 2**30}, "", "over the limit"),
        ({"dtype": "bf61"}, "dtype", "unknown dtype"),
        ({"dtype": "int64"}, "dtype", "cannot multiply"),
        ({"dtype": ["int8", "fp16"]}, "dtype", "int8 by fp16"),
        ({"dtype": []}, "dtype", "two operands"),
        ({"out_dtype": "int32"}, "out_dtype", "cannot give"),
        ({"group_tokens": [1, 2]}, "m", "add up to 3"),
        ({"group_tokens": [9, -1]}, "group_tokens[1]", "greater than"),
        ({"group_tokens": []}, "group_tokens", "at least 1"),
        ({"group_tokens": [8], "batch": 2}, "batch", "no batch"),
        ({"group_tokens": [8], "trans_a": True}, "trans_a", "cannot be transposed"),
        ({"weight_format": "NCHW"}, "weight_format", "FRACTAL_NZ"),
        ({"transb": True}, "transb", "trans_b"),
    ],
)
def test_bad_fields_are_refused_with_their_place(change, place, words):
    with pytest.raises(InputError, match=words) as raised:
        parse_op(PLAIN | change)
    assert raised.value.place == place
