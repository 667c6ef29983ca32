"""Profilers' rows of ops without a tiling, with their omitted inputs as empty slots or as none."""

import pytest

import tilefwk
from support.reference import shared
from tilefwk.base.errors import InputError
from tilefwk.kinds.profiled import ProfiledKernel, Slot
from tilefwk.kinds.registry import op_from_profile

POOL, TABLE = "900x128x1x512", "2x64:int32"
LENGTHS = "2:int32 2:int32"
ROWS = {
    "sparse attention": (
        "SparseFlashAttention",
        f"6x16x512 {POOL} {POOL} 6x1x2048:int32 {TABLE} {LENGTHS} 6x16x64 900x128x1x64",
        {"requests": 2, "tokens": 6, "heads": 16, "head_dim": 576, "topk": 2048, "kv_len": 5000},
    ),
    "over an 8-bit cache": (
        "KvQuantSparseFlashAttention",
        f"6x64x576 9x128x1x656:int8 9x128x1x656:int8 6x1x2048:int32 - - {TABLE} {LENGTHS}",
        {"requests": 2, "head_dim": 576, "dtype": "int8"},
    ),
    "indexer": (
        "LightningIndexer",
        f"6x32x128 900x128x1x128 6x32 {LENGTHS} {TABLE}",
        {"requests": 2, "tokens": 6, "heads": 32, "kv_len": 5000, "ratio": 0},
    ),
    "pooled indexer": (
        "VllmAscendQuantLightningIndexerV2",
        f"6x64x128:int8 9x128x1x128:int8 6x64:fp16 6x64:fp16 9x128x1:fp16 3:int32 - - - - {TABLE}",
        {"requests": 2, "heads": 64, "dtype": "int8", "ratio": 4},
    ),
    "window alone": (
        "SparseAttnSharedkv",
        f"6x8x512 {POOL} - - - {TABLE} - 3:int32 - - - 2:int32 8:fp32 1024:int32",
        {"requests": 2, "ratio": 0, "topk": 0, "window": 128},
    ),
    "chosen entries": (
        "SparseAttnSharedkv",
        f"6x8x512 {POOL} {POOL} - 6x1x512:int32 {TABLE} {TABLE} 3:int32 8:fp32",
        {"ratio": 4, "topk": 512},
    ),
    "all entries": (
        "SparseAttnSharedkv",
        f"6x8x512 {POOL} {POOL} - - {TABLE} {TABLE} 3:int32 8:fp32",
        {"ratio": 128, "topk": 0},
    ),
    "blocks": (
        "SparseAttentionScore",
        f"6x16x128 90x128x2x128 90x128x2x128 2x6x16:int32 {TABLE} 2x6:int32 {LENGTHS}",
        {"requests": 2, "heads": 16, "kv_heads": 2, "topk": 2048},
    ),
    "compressor": (
        "Compressor",
        f"6x4096 1024x4096 1024x4096 70x8x2048:fp32 4x1024:fp32 512 3x64 3x64 {TABLE}",
        {"tokens": 6, "hidden": 4096, "head_dim": 512, "ratio": 4},
    ),
    "mix": ("HcPre", "6x4x4096 24x16384:fp32 3:fp32 24:fp32", {"tokens": 6, "heads": 4}),
    "spread": ("HcPost", "6x4096 6x4x4096 6x4:fp32 6x4x4:fp32", {"tokens": 6, "hidden": 4096}),
    "recurrence with drafts": (
        "RecurrentGatedDeltaRule",
        "8x8x128 8x8x128 8x24x128 8x24 50x24x128x128:fp32 3:int32 8:int32 8x24:fp32 - 2:int32",
        {"requests": 2, "tokens": 8, "heads": 24, "kv_heads": 8},
    ),
    "chunks": (
        "ChunkGatedDeltaRuleFwd",
        "1x4x8192x128 1x4x8192x128 1x8x8192x128 1x8x8192:fp32 1x8x8192x64 1x8x128x128:fp32",
        {"tokens": 8192, "heads": 8, "kv_heads": 4},
    ),
    "convolution": (
        "CausalConv1d",
        "8x2048 4x2048 - 50x3x2048 3:int32 2:int32",
        {"requests": 2, "tokens": 8, "hidden": 2048, "window": 4},
    ),
    "experts": (
        "DispatchFFNCombineBF16",
        "3x6144 8x6144x4096 8x2048x6144 3x8:int32 - - 3x8:fp32",
        {"tokens": 3, "hidden": 6144, "inter": 2048, "topk": 8, "dtype": "bf16"},
    ),
    "packed experts": (
        "DispatchFFNCombineW4A8",
        "3x6144 8x6144x512:int32 8x2048x768:int32 3x8:int32 8x4096:int64 8x6144:int64 3x8:fp32",
        {"inter": 2048, "dtype": "w4a8"},
    ),
}


def slots(text):
    for word in text.split():
        shape, _, dtype = word.partition(":")
        sizes = () if word == "-" else tuple(map(int, shape.split("x")))
        yield Slot(sizes, dtype or "bf16")


def read(name, inputs, **attributes):
    return op_from_profile(ProfiledKernel(name, tuple(slots(inputs)), (), attributes=attributes))


@pytest.mark.parametrize("case", ROWS)
def test_a_row_gives_its_sizes(case):
    name, inputs, expected = ROWS[case]
    op = read(name, inputs, kv_lens="4000,6000")
    assert {key: getattr(op, key) for key in expected} == expected
    assert read(name, inputs.replace(" -", ""), kv_lens="4000,6000") == op


@pytest.mark.parametrize("case", ROWS)
def test_a_row_that_lacks_an_input_is_read_or_refused_in_words(case):
    name, inputs, _ = ROWS[case]
    words, refusals = inputs.split(), 0
    for kept in range(len(words)):
        for changed in (words[:kept], [*words[:kept], "7", *words[kept + 1 :]]):
            try:
                read(name, " ".join(changed), kv_lens="5000")
            except InputError:
                refusals += 1
    assert refusals


def test_a_length_is_assumed_only_where_the_time_stops_growing():
    assert "at least 2,048 keys" in read(*ROWS["sparse attention"][:2]).assumed[0]
    for case in ("indexer", "all entries"):
        with pytest.raises(InputError, match="--kv-lens"):
            read(*ROWS[case][:2])


@pytest.mark.parametrize(
    ("name", "op", "tokens"),
    [("fused_moe", "DispatchFFNCombine", 32), ("hybrid_profile", "RecurrentGatedDeltaRule", 36)],
)
def test_a_servers_profile_gives_such_an_op(name, op, tokens):
    workload = tilefwk.load(shared(f"cases/serving/{name}.csv"), "910B3,clock_mhz=1650")
    assert [(each.op, each.tokens) for each in workload.ops if each.kind == "fixed"] == [
        (op, tokens)
    ]
