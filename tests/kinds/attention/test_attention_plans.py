"""Every legal tiling of generated ops keeps the contract and computes the right thing."""

from hypothesis import given, settings
from hypothesis import strategies as st

from support.template_contract import (
    assert_computes_the_right_thing,
    assert_keeps_contract,
    make_template,
)


@st.composite
def attention_ops(draw, longest_query, longest_keys, heads):
    batch = draw(st.integers(1, 4))
    kv_heads, group, head_dim, head_dim_v = draw(st.sampled_from(heads))

    def lengths(longest):
        length = st.integers(0, 3) | st.integers(0, longest) | st.integers(longest // 2, longest)
        return draw(st.lists(length, min_size=batch, max_size=batch))

    fields = {
        "kind": "attention",
        "layout": draw(st.sampled_from(["BSND", "BNSD", "TND", "NTD"])),
        "q_heads": kv_heads * group,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "head_dim_v": head_dim_v,
        "q_lens": lengths(longest_query),
        "kv_lens": lengths(longest_keys),
        "sparse_mode": draw(st.sampled_from([0, 1, 2, 3, 4, 9])),
        "backward": draw(st.integers(0, 3)) == 3,
        "l2": draw(st.sampled_from(["cold", "warm"])),
    }
    if fields["sparse_mode"] in (0, 4):
        tokens = st.none() | st.integers(-20, longest_keys // 2)
        fields |= {"pre_token": draw(tokens), "next_token": draw(tokens)}
    if not fields["backward"]:
        fields["page_size"] = draw(st.sampled_from([0, 0, 16, 48, 128, 1024]))
        fields["prefix"] = draw(st.sampled_from([0, 0, 0, 37, 200]))
    return fields


CHIPS = st.sampled_from(["910B2", "910B4", "Ascend950PR_9579", "Ascend950PR_9599"])
REAL_HEADS = [(8, 4, 128, 128), (1, 16, 576, 512), (2, 7, 192, 128), (4, 1, 256, 256)]
SMALL_HEADS = [(2, 3, 8, 4), (1, 1, 16, 16), (1, 2, 576, 512)]


@settings(max_examples=80, derandomize=True, deadline=None)
@given(attention_ops(1500, 20_000, REAL_HEADS), CHIPS)
def test_generated_ops_keep_the_contract(fields, soc):
    assert_keeps_contract(make_template(fields, soc), count=3)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(attention_ops(60, 600, SMALL_HEADS), CHIPS)
def test_tiled_execution_equals_untiled(fields, soc):
    assert_computes_the_right_thing(make_template(fields, soc))
