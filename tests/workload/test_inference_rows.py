"""Rows of inference, with and without the slots of omitted inputs."""

import re

import pytest

import tilefwk
from support.profiles import csv_text, row, step
from support.template_contract import assert_computes_the_right_thing, make_template
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.profiled import ProfiledKernel, Slot
from tilefwk.kinds.registry import op_from_profile

A3 = find_chip("A3")


def slots(text):
    """`4,8 int8 NZ;;16` is three slots: a tensor is bf16 and ND unless it says otherwise."""
    for each in text.split(";") if text else ():
        shape, dtype, layout = (*each.split(), None, None, None)[:3]
        sizes = tuple(map(int, shape.split(","))) if shape else ()
        yield Slot(sizes, shape and (dtype or "bf16"), "FRACTAL_NZ" if layout else "ND")


def read(op_type, inputs, outputs="", **more):
    facts = {"attributes": {"kv_lens": "1000"}, "chip": A3, "clock_mhz": A3.clock_mhz} | more
    return op_from_profile(
        ProfiledKernel(op_type, *map(tuple, map(slots, (inputs, outputs))), **facts)
    )


FUSED, QUANT, WIDENED = "FusedInferAttentionScore", "QuantBatchMatmulV3", "WeightQuantBatchMatmulV2"
GAP = ";" * 9
INT8 = "64,512 int8;512,256 int8"
EXPERTS = "64,512 int8;4,512,256 int8"
POOLS = "90,128,512;90,128,512"
ROWS = [
    # Attention
    (FUSED, f"900,32,128;900,8,128;900,8,128;;2048,2048 int8;3 int64;3 int64{GAP}", "",
     {"layout": "TND", "batch": 3, "q_lens": 300, "kv_heads": 8, "sparse_mode": 3}),
    (FUSED, "900,8,128;900,8,128;900,8,128;;;3 int64;3 int64", "",
     {"layout": "TND", "batch": 3, "sparse_mode": 0}),
    (FUSED, "8,900,128;2,900,128;2,900,128;;;3 int64;3 int64", "",
     {"layout": "NTD", "q_heads": 8, "kv_heads": 2, "q_lens": 300}),
    (FUSED, f"900,16,128;900,16,128;900,16,128;;2048,2048 bool;2 int64;2 int64{GAP}"
            "900,16,64;900,16,64", "", {"head_dim": 192, "head_dim_v": 128, "prefix": 0}),
    (FUSED, f"4,32,128;{POOLS};;;4 int64;4 int64{GAP}4,16 int32", "",
     {"layout": "TND", "q_heads": 32, "kv_heads": 4, "page_size": 128}),
    (FUSED, f"4,1,4096;{POOLS};;;;4 int64{GAP}4,16 int32", "", {"layout": "BSH", "q_heads": 32}),
    (FUSED, f"4,1,8192;{POOLS};;;;4 int64{GAP}4,16 int32{GAP}4,1,1024;90,128,64", "",
     {"q_heads": 16, "kv_heads": 1, "head_dim": 576}),
    (FUSED, f"4,2,16,512;90,1,128,512;90,1,128,512;;;;4 int64{GAP}4,16 int32{GAP}"
            "4,2,16,64;90,1,128,64", "", {"layout": "BSND", "q_lens": 2, "head_dim": 576}),
    (FUSED, f"2,8,1,128;2,8,900,128;2,8,900,128{GAP}1,8,256,128;1,8,256,128;1 int64", "",
     {"layout": "BNSD", "prefix": 256, "head_dim": 128, "assumed": ("layout BNSD",)}),
    ("PromptFlashAttention", "1,32,64,128;1,32,64,128;1,32,64,128;;1,1,32,32 bool", "",
     {"layout": "BSND", "q_lens": 32, "sparse_mode": 1}),
    ("IncreFlashAttention", "2,32,1,128;2,8,4,128;2,8,4,128", "", {"layout": "BNSD", "kv_lens": 4}),
    ("FlashAttentionScore", "1,8,4096,128;1,8,4096,128;1,8,4096,128;;;;2048,2048 bool",
     "1,8,4096,8 fp32;1,8,4096,8 fp32", {"training": True, "sparse_mode": 3}),
    ("PagedAttentionMaskNdKernel", "12,32,128;90,128,16,128;90,128,16,128;12,8 int32;12 int32", "",
     {"batch": 12, "q_lens": 1, "kv_heads": 16, "page_size": 128, "kv_lens": 1000}),
    ("RINGMLAPrefillBF16Kernel", "2048,16,128;2048,16,64;" * 2 + "2048,16,128;512,512",
     "", {"head_dim": 192, "head_dim_v": 128, "q_lens": 2048, "sparse_mode": 3}),
    ("UnpadFlashAttentionBF16NdKernel", "600,8,128;600,2,128;600,2,128;128,128;2 int32", "",
     {"batch": 2, "q_lens": 300, "sparse_mode": 3}),
    # Matmuls
    (QUANT, f"{INT8};256 fp32;;256 int32;64 fp32", "64,256", {"bias": True, "assumed": ()}),
    (QUANT, f"{INT8};256 fp32;;256;64 fp32", "64,256", {"bias": True}),
    (QUANT, f"{INT8};256 fp32;;256 fp32;", "64,256", {"bias": True}),
    (QUANT, f"{INT8};1 fp32;;256 fp32;64 fp32", "64,256", {"bias": True}),
    (QUANT, f"{INT8};256;;;64 fp32", "64,256", {"bias": False, "assumed": ()}),
    (QUANT, f"{INT8};256 fp32;256 fp32;;", "64,256 int8", {"bias": False}),
    (QUANT, "256,512 int8;512,256 int8;256 fp32;;;256 fp32", "256,256", {"bias": False}),
    (QUANT, "1,16384 fp8;192,1024,16,32 fp8 NZ;256,6144,2 uint8;;;1,256,2 uint8", "1,6144",
     {"n": 6144, "k": 16384, "bias": False}),
    (WIDENED, "8,512;512,256 int4;4,256;4,256;;;", "8,256", {"bias": False}),
    (WIDENED, "8,512;512,32 int32;256;;;;256 fp32", "8,256",
     {"dtype": ("bf16", "int4"), "bias": True}),
    ("GroupedMatmul", f"{EXPERTS};;4,256;;;;4 int64;64 fp32", "64,256", {"bias": False}),
    ("GroupedMatmulV4", f"{EXPERTS};4,256 int32;4,256;;;;4 int64", "64,256", {"bias": True}),
    ("GroupedMatmul", "64,512;4,512,256;;;;;;4 int64", "64,256", {"bias": False}),
    ("GroupedMatmulSwigluQuantV2", "8,6144 int8;8 fp32;256 int64;256,8,384,16,64 int4 NZ;"
     "256,512 fp32;256,512 fp32", "8,256 int8;8 fp32", {"m": 8, "n": 512, "k": 6144}),
    ("TransposeBatchMatMul", "4096,8,512;8,512,256", "4096,8,256",
     {"batch": 8, "m": 4096, "n": 256}),
    # Vector kernels
    ("AddRmsNormBias", "12,64;12,64;64;64", "12,64;12,1 fp32;12,64",
     {"op": "AddRmsNorm", "inputs": ((12, 64), (12, 64), (64,), (64,))}),
    ("AddRmsNormQuant", "12,64;12,64;64;64 fp32;;64 int32;", "12,64 int8;1 int8;12,64",
     {"dtype": ("bf16", "bf16", "bf16", "fp32", "int32")}),
    ("AddRmsNormDynamicQuant", "48,64;48,64;64;;;64", "48,64 int8;1 int8;48,64;48 fp32;1 fp32",
     {"inputs": ((48, 64), (48, 64), (64,), (64,))}),
    ("DynamicQuantV2", "48,64;4,64;4 int32", "48,64 int8;48 fp32", {"inputs": ((48, 64), (64,))}),
    ("DequantSwigluQuant", "4,128 int32;128,1 fp32;4 fp32;;64 fp32;;", "4,64 int8;4 fp32",
     {"inputs": ((4, 128), (128,), (4, 1), (64,)), "assumed": ()}),
    ("DequantSwigluQuant", "48,128 int32;3,128 fp32;48 fp32;;3,64 fp32;;3 int64",
     "48,64 int8;48 fp32", {"inputs": ((48, 128), (128,), (48, 1), (64,))}),
    ("DequantSwigluQuant", "4,128;;;;64 fp32", "4,64 int8;4 fp32",
     {"inputs": ((4, 128), (), (), (64,))}),
    ("ApplyRotaryPosEmb", "1,1,16,128;1,1,2,128;1,1,1,128;1,1,1,128", "",
     {"inputs": ((1, 1, 18, 128), (1, 1, 1, 128), (1, 1, 1, 128))}),
    ("ApplyRotaryPosEmb", "2,4,9,64;2,4,9,64;2,1,9,64;2,1,9,64", "",
     {"inputs": ((2, 8, 9, 64), (2, 1, 9, 64), (2, 1, 9, 64))}),
    ("_triton_rope_siso", "40,32,128;40,64;40,64", "40,32,128",
     {"inputs": ((40, 32, 128), (40, 1, 128), (40, 1, 128))}),
    ("_triton_rope", "40,512;40,128;8192,128;40 int64", "",
     {"inputs": ((40, 5, 128), (40, 1, 128), (40, 1, 128))}),
    ("InterleaveRope", "4,8,1,64;4,1,1,64;4,1,1,64", "4,8,1,64", {"op": "RotaryPositionEmbedding"}),
    ("MoeGatingTopK", "4,384 fp32;384 fp32", "4,12 fp32;4,12 int32",
     {"inputs": ((4, 384), (384,))}),
    ("MoeGatingTopKSoftmaxV2", "4,128;", "4,8;4,8 int32", {"op": "MoeGatingTopK"}),
    ("MoeInitRoutingV3", "40,64;40,4 int32;;", "160,64;160 int32", {"shape": (40, 4, 64)}),
    ("MoeFinalizeRoutingV2", "160,64;160 int32;;;;40,4;", "40,64",
     {"inputs": ((40, 4, 64), (40, 4, 1)), "axis": (1,)}),
    ("ScatterPaKvCache", "12,4,128;99,128,4,128;12 int32;12,4,128;99,128,4,128;;;", "",
     {"op": "CacheWrite", "inputs": ((12288,),)}),
    ("ReshapeAndCacheNdKernel", "6144;6144;6488064;6488064;12 int32", "", {"inputs": ((12288,),)}),
    ("Scatter", "1,2,768,128;1 int64;1,2,1,128", "1,2,768,128", {"inputs": ((256,),)}),
    ("KvRmsNormRopeCache", "4,1,1,576;512;4,1,1,64;4,1,1,64;4 int64;9,128,1,64;9,128,1,512", "",
     {"inputs": ((4, 576), (576,))}),
    ("StridedSliceD", "1,20,16,72", "1,20,16,36", {"op": "Slice", "shape": (1, 20, 16, 36)}),
    ("StridedSliceD", "8,25", "8", {"shape": (8, 1)}),
]  # fmt: skip


@pytest.mark.parametrize(("op_type", "inputs", "outputs", "wanted"), ROWS)
def test_a_row_gives_the_same_op_without_its_empty_slots(op_type, inputs, outputs, wanted):
    op = read(op_type, inputs, outputs)
    assert {name: getattr(op, name) for name in wanted} == wanted
    compact = re.sub(";+", ";", inputs).strip(";")
    assert read(op_type, compact, outputs).identity() == op.identity()
    if op.kind == "vector":
        assert_computes_the_right_thing(make_template(op.identity()), count=1)


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "named"),
    [
        (FUSED, "2,8,1,128;2,8,900,128;2,8,900,128;2,8,1,900", "", "bf16 2x8x1x900"),
        (FUSED, f"4,32,128;{POOLS};4 int64;4 int64;4,16 int32;32", "", "bf16 32"),
        ("MatMulV2", "8,16;16,32;32;16,32 int8", "8,32", "int8 16x32"),
        ("RmsNorm", "8,64;64;64 fp32", "8,64", "fp32 64"),
        ("MoeFinalizeRoutingV2", "160,64;160 int32;40,64;40,4", "40,64", "bf16 40x64"),
    ],
)
def test_an_input_without_a_field_is_named(op_type, inputs, outputs, named):
    assert f"these inputs are not timed: {named}" in read(op_type, inputs, outputs).assumed


def test_the_cubes_time_can_decide_the_layout():
    inputs = ";".join(["64,32,128,128"] * 3)
    assert read("PromptFlashAttention", inputs, mac_us=50.0, block_dim=24).layout == "BNSD"
    assert read("PromptFlashAttention", inputs, mac_us=13.0, block_dim=24).layout == "BSND"


@pytest.mark.parametrize(("mac_us", "mode"), [(None, 3), (60.0, 3), (99.0, 1)])
def test_a_mask_of_2048_is_causal_unless_the_counters_deny_it(mac_us, mode):
    inputs = ";".join(["1,16,2048,128"] * 3 + ["2048,2048 bool"])
    assert read(FUSED, inputs, mac_us=mac_us, duration_us=300.0).sparse_mode == mode


@pytest.mark.parametrize("mac_us", [None, 0.01, 2.7, 25.0])
@pytest.mark.parametrize("duration_us", [8.5, 30.0, 110.0])
def test_no_grouped_matmul_has_a_roofline_over_its_duration(duration_us, mac_us):
    inputs = "384,3072 int8;32,3072,2048 int8;32 int64"
    op = read("GroupedMatmul", inputs, "384,2048 int32", duration_us=duration_us, mac_us=mac_us)
    assert tilefwk.estimate(tilefwk.make_workload([op], "A3")).kernels[0].bound_us <= duration_us
    assert "capacity" in op.assumed[0]
    assert len(op.group_tokens) == 32


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_the_prologue_of_mla_is_a_graph_that_no_route_reaches(weights):
    inputs = (
        f"4,3072;3072,1536;1536,1536 {weights};8,128,512;3072,576;1536;512;4,64;4,64;9,128,1,512"
    )
    workload = tilefwk.make_workload([read("MlaPrologV3", inputs)], "A3")
    (graph,) = tilefwk.tune(workload, direct=True).kernels
    assert (graph.gain, tilefwk.replay(workload).missed) == (1, [])
    assert {child.route for child in graph.children} == {"none"}
    assert sum(child.kind == "matmul" for child in graph.children) == 4
    assert {child.baseline for child in graph.children} == {"stand-in"}
    with pytest.raises(InputError, match="contradict"):
        read("MlaPrologV3", inputs.replace("3072,576", "3072,512"))


def test_no_clock_is_advised_that_a_row_refutes(tmp_path, caplog):
    def warnings(*rows):
        slowed = [each | {"aic_total_cycles": str(round(1500 * 24 * float(each["Duration(us)"])))}
                  for each in rows[:1]]  # fmt: skip
        (tmp_path / "rows.csv").write_text(csv_text([*slowed, *rows[1:]]))
        caplog.clear()
        tilefwk.load(tmp_path / "rows.csv", "910B2")
        return caplog.text

    slow = step()[0]
    assert "clock_mhz=1500" in warnings(slow)
    assert not warnings(slow, slow | {"Type": "Conv2D", "Duration(us)": "700"})
    product = row("MatMulV2", "4096,2048;1280,2048", "4096,1280", 0, 70.0, "AI_CORE")
    assert not warnings(product | {"aic_mac_time(us)": "63"})
