import pytest

from support.template_contract import make_template
from tilefwk.base.errors import InputError
from tilefwk.kinds.registry import parse_op

BASE = {"kind": "attention", "q_heads": 32, "head_dim": 128, "q_lens": 1, "kv_lens": [9, 9]}


def op(**fields):
    return parse_op(BASE | fields)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"batch": 2, "q_lens": [1, 1], "kv_lens": 9, "kv_heads": 32, "head_dim_v": 128}),
        ({"sparse_mode": 3}, {"sparse_mode": "causal", "next_token": 0, "pre_token": 2**31 - 1}),
        ({"sparse_mode": 3}, {"sparse_mode": "RIGHT_DOWN_CAUSAL"}),
        ({"sparse_mode": 2}, {"sparse_mode": "leftUpCausal"}),
        ({"layout": "sbh"}, {"layout": "SBH", "training": True}),
        ({"head_dim": 576}, {"head_dim": 576, "head_dim_v": 512, "kv_heads": 1}),
    ],
)
def test_equal_problems_are_equal_records(one, other):
    assert op(**one).identity() == op(**other).identity()
    assert hash(op(**one)) == hash(op(**other))


def test_mode_zero_masks_only_when_it_has_tokens():
    assert not op().is_masked
    assert op(next_token=0).is_masked


def test_other_lengths_are_the_same_family_and_prefill_shows_in_the_sizes():
    decode, mixed = op(kv_lens=[900, 700, 50]), op(q_lens=[1, 700], kv_lens=[900, 700])
    assert decode.family() == mixed.family()
    assert mixed.sizes() == (2, 701, 700, 1600, 900, 700)
    assert decode.sizes() == (3, 3, 1, 1650, 900, 1)


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"kv_heads": 5}, "kv_heads"),
        ({"q_lens": [1, 1, 1]}, "kv_lens"),
        ({"batch": 3}, "kv_lens"),
        ({"q_lens": []}, "q_lens"),
        ({"q_lens": -1}, "q_lens"),
        ({"q_lens": True}, "q_lens"),
        ({"kv_lens": [1.5]}, "kv_lens"),
        ({"kv_lens": 10**30}, "kv_lens"),
        ({"kv_lens": 2**24, "batch": 2**16}, "kv_lens"),
        ({"sparse_mode": 5}, "sparse_mode"),
        ({"sparse_mode": -3}, "sparse_mode"),
        ({"sparse_mode": 3, "pre_token": 128}, "pre_token"),
        ({"layout": "BSDN"}, "layout"),
        ({"dtype": "int8"}, "dtype"),
        ({"head_dim": 560}, "head_dim"),
        ({"backward": True, "page_size": 128}, "page_size"),
    ],
)
def test_bad_fields_are_refused_with_their_place_and_a_fix(fields, place):
    with pytest.raises(InputError) as caught:
        op(**fields)
    assert caught.value.place == place
    assert caught.value.fix


def test_a_grid_too_large_to_time_is_refused():
    fields = BASE | {"q_heads": 256, "kv_heads": 1, "head_dim": 64, "q_lens": 2**24}
    with pytest.raises(InputError, match="too large"):
        make_template(fields)
