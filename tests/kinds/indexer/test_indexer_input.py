import pytest

from tilefwk.base.errors import InputError
from tilefwk.kinds.indexer import KIND
from tilefwk.kinds.profiled import ProfiledKernel, Slot
from tilefwk.kinds.registry import parse_op

FIELDS = {"kind": "sparse_indexer_grad", "q_lens": 64, "kv_lens": 64, "q_heads": 8, "topk": 512}


def test_equal_problems_have_one_identity():
    spelt = {"q_lens": [64, 64], "dtype": "bfloat16", "layout": "bsnd", "sparse_mode": "causal"}
    assert parse_op(FIELDS | spelt).identity() == parse_op(FIELDS | {"batch": 2}).identity()


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"sparse_mode": 2}, "sparse_mode"),
        ({"sparse_mode": "band"}, "sparse_mode"),
        ({"cmp_ratio": 0}, "cmp_ratio"),
        ({"dtype": "fp32"}, "dtype"),
        ({"layout": "BNSD"}, "layout"),
        ({"layout": "BSH"}, "layout"),
        ({"q_heads": 12}, "q_heads"),
        ({"topk": 0}, "topk"),
        ({"topk": 1536}, "topk"),
        ({"q_lens": 0}, "q_lens"),
        ({"q_lens": -1}, "q_lens"),
        ({"q_lens": 2**24}, "q_lens"),
        ({"kv_lens": 2**24, "batch": 128}, "kv_lens"),
        ({"q_lens": [1, 2]}, "q_lens"),
        ({"kv_lens": [1, 2], "batch": 3, "layout": "TND"}, "kv_lens"),
        ({"cmp_residual": 1}, "cmp_residual"),
        ({"cmp_residual": 1, "cmp_ratio": 4, "sparse_mode": 0}, "cmp_residual"),
    ],
)
def test_a_bad_field_is_named_with_a_fix(change, place):
    with pytest.raises(InputError) as caught:
        parse_op(FIELDS | change)
    assert caught.value.place == place
    assert caught.value.fix


def row(queries, keys, *more, outputs=()):
    inputs = (
        Slot((*queries, 32, 128), "fp16"),
        Slot((*keys, 1, 128), "fp16"),
        Slot((*queries, 32), "fp32"),
        Slot((*queries, 1, 1024), "int32"),
        Slot((*queries, 1, 1024), "fp32"),
        *(Slot(shape, "int32") for shape in more),
    )
    return ProfiledKernel("SparseLightningIndexerKLLossGrad", inputs, outputs)


def test_a_padded_row_is_read_from_its_shapes():
    op = KIND.from_profile(row((2, 128), (2, 256), (), ()))
    read = {"dtype": "fp16", "batch": 2, "q_lens": 128, "kv_lens": 256, "q_heads": 32, "topk": 1024}
    assert op.identity() == parse_op(FIELDS | read).identity()
    assert "a causal mask" in op.assumed


def test_a_packed_row_states_its_guesses():
    op = KIND.from_profile(row((4001,), (1000,), (3,), (3,)))
    assert (op.layout, op.q_lens, op.kv_lens, op.cmp_ratio) == ("TND", (2000, 2001), 500, 4)
    assert "spread evenly" in str(op.assumed)
    assert "cmp_ratio 4" in str(op.assumed)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (row((128,), (128,)), "cu_seqlens"),
        (row((2, 128), (3, 128)), "disagree"),
        (row((2, 128), (2, 128), outputs=(Slot((2, 64, 32, 128), "fp16"),)), "an output is"),
        (ProfiledKernel("SparseLightningIndexerKLLossGrad", (), ()), "missing"),
    ],
)
def test_a_row_that_cannot_be_trusted_is_skipped_with_the_reason(kernel, reason):
    with pytest.raises(InputError, match=reason):
        KIND.from_profile(kernel)


def test_other_rows_are_left_to_other_kinds():
    assert KIND.from_profile(ProfiledKernel("LightningIndexer", (), ())) is None
