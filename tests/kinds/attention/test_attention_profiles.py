import pytest

from tilefwk.base.errors import InputError
from tilefwk.kinds.attention import KIND
from tilefwk.kinds.profiled import ProfiledKernel, Slot


def slots(given):
    """Slots by position: a shape, or a shape and a dtype."""
    typed = {at: one if isinstance(one[-1], str) else (*one, "bf16") for at, one in given.items()}
    filled = (typed.get(at, (None,)) for at in range(max(typed) + 1))
    return tuple(Slot(one[:-1], one[-1]) for one in filled)


def infer(op_type, inputs, outputs=None, **more):
    kernel = ProfiledKernel(op_type, slots(inputs), slots(outputs) if outputs else (), **more)
    return KIND.from_profile(kernel)


def fused(inputs, **attributes):
    return infer("FusedInferAttentionScore", inputs, attributes=attributes)


def heads(op):
    return op.layout, op.q_heads, op.kv_heads, op.head_dim, op.head_dim_v


SBH = {0: (4096, 1, 2048), 1: (4096, 1, 1024), 2: (4096, 1, 1024)}
SUMS = (1, 16, 4096, 8, "fp32")
PAGED = {0: (3, 32, 128), 1: (3238, 128, 512), 2: (3238, 128, 512), 4: (2048, 2048, "int8")}
PAGED |= {5: (3, "int64"), 6: (3, "int64"), 14: (3, 288, "int32")}


def test_other_ops_are_left_to_other_kinds():
    assert infer("MatMulV2", SBH) is None


def test_the_softmax_statistics_give_the_heads_of_forward_and_backward():
    mask = (2048, 2048, "bool")
    forward = infer("FlashAttentionScore", SBH | {6: mask}, {0: SUMS, 1: SUMS})
    backward = infer("FlashAttentionScoreGrad", SBH | {3: SBH[0], 4: mask, 5: SUMS, 6: SUMS})
    assert heads(forward) == ("SBH", 16, 8, 128, 128)
    assert (forward.sparse_mode, forward.assumed) == (3, ("the mask is causal",))
    assert backward.identity() == forward.identity() | {"backward": True}


@pytest.mark.parametrize(("mac_us", "mode"), [(287.0, 3), (530.0, 1)])
def test_the_cubes_busy_time_tells_whether_a_full_mask_skips_blocks(mac_us, mode):
    counters = {"mac_us": mac_us, "block_dim": 20, "clock_mhz": 1650.0}
    inputs = SBH | {6: (4096, 4096, "bool")}
    assert infer("FlashAttentionScore", inputs, {0: SUMS, 1: SUMS}, **counters).sparse_mode == mode


def test_flattened_statistics_take_the_sequence_axis_from_the_mask():
    inputs = dict.fromkeys(range(3), (2, 8192, 640)) | {6: (1, 1, 8192, 8192)}
    op = infer("FlashAttentionScore", inputs, dict.fromkeys(range(2), (655360, "fp32")))
    assert (*heads(op), op.batch) == ("BSH", 5, 5, 128, 128, 2)


def test_a_packed_training_batch_is_spread_over_its_requests():
    inputs = dict.fromkeys(range(3), (1000, 8, 64)) | {8: (4, "int64"), 9: (4, "int64")}
    op = infer("FlashAttentionScore", inputs, dict.fromkeys(range(2), (1000, 8, 8, "fp32")))
    assert (*heads(op), op.batch, op.q_lens, op.training) == ("TND", 8, 8, 64, 64, 4, 250, True)
    assert "spread evenly" in op.assumed[0]


@pytest.mark.parametrize("sums", [(1, 3, 4096, 8, "fp32"), (2, 16, 4096, 8, "fp32")])
def test_a_row_that_contradicts_itself_is_refused(sums):
    with pytest.raises(InputError, match="contradict"):
        infer("FlashAttentionScore", SBH, {0: sums, 1: sums})


def test_paged_lengths_come_from_the_option_unless_the_row_records_them():
    op = fused(PAGED, kv_lens="10, 20,30")
    assert (*heads(op), op.page_size) == ("TND", 32, 4, 128, 128, 128)
    assert (op.q_lens, op.kv_lens) == (1, (10, 20, 30))
    assert fused(PAGED, kv_lens="7", avg_seq_len="-1").kv_lens == 7
    assert fused(PAGED, kv_lens="7", avg_seq_len="4096").kv_lens == 4096


@pytest.mark.parametrize("kv_lens", ["", "1,2", "many", "nan", "40000", "0"])
def test_missing_or_impossible_paged_lengths_name_the_option(kv_lens):
    with pytest.raises(InputError, match="--kv-lens"):
        fused(PAGED, kv_lens=kv_lens)


def test_recorded_query_lengths_are_cumulative_and_paged_key_lengths_are_not():
    op = fused(
        PAGED | {0: (102, 32, 128)},
        actual_seq_lengths_values="1,2,102",
        actual_seq_lengths_kv_values="500,600,700",
        input_layout="TND",
        sparse_mode="3",
    )
    assert (op.q_lens, op.kv_lens, op.assumed) == ((1, 1, 100), (500, 600, 700), ())


def test_rotary_inputs_make_it_mla():
    inputs = {0: (4, 16, 1, 512), 1: (1135, 1, 128, 512), 2: (1135, 1, 128, 512)}
    inputs |= {14: (4, 1135, "int32"), 24: (4, 16, 1, 64), 25: (1135, 1, 128, 64)}
    assert heads(fused(inputs, avg_seq_len="2048")) == ("BNSD", 16, 1, 576, 512)


@pytest.mark.parametrize(
    ("query", "key", "layout"),
    [
        ((2, 32, 1, 128), (2, 8, 900, 128), "BNSD"),
        ((2, 1, 32, 128), (2, 900, 8, 128), "BSND"),
        ((2, 1, 4096), (2, 900, 1024), "BSH"),
    ],
)
def test_contiguous_layouts_are_told_apart_and_the_guess_is_stated(query, key, layout):
    op = infer("IncreFlashAttention", {0: query, 1: key, 2: key})
    assert (*heads(op), op.batch, op.kv_lens) == (layout, 32, 8, 128, 128, 2, 900)
    assert f"layout {layout}" in op.assumed


def test_a_quantised_cache_is_refused():
    with pytest.raises(InputError, match="quantised"):
        fused(PAGED | {1: (3238, 128, 512, "int8")}, kv_lens="9")
