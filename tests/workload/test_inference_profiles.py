"""The inputs of ../shared/cases/outside, with the results that its README states; and p11."""

from statistics import median

import pytest

import tilefwk
from support.reference import shared
from tilefwk.workload import write_workload


def case(name, soc="A3", **options):
    workload = tilefwk.load(shared(f"cases/outside/{name}"), soc, **options)
    assert not workload.skipped
    return workload.ops, tilefwk.estimate(workload)


def test_mla_is_one_op_with_or_without_empty_slots():
    (op,), report = case("mla_without_empty_slots.csv", kv_lens=[4096])
    assert (op.label[:17], op.count) == ("MLA bf16 32/1x576", 2)
    assert report.kernels[0].bound_us == pytest.approx(21.7, abs=0.05)


def test_a_bias_is_found_without_empty_slots():
    assert case("bias_without_empty_slots.csv")[0][0].bias


def test_the_rows_of_a_grouped_matmul_are_a_capacity():
    (op,), report = case("grouped_buffer_rows.csv", "950DT_9582")
    assert op.m * op.work_share == pytest.approx(5450, abs=10)
    assert report.kernels[0].bound_us <= 87.5
    assert "capacity" in op.assumed[0]


def test_the_counters_outrank_the_size_of_a_mask():
    assert case("full_mask_of_2048.csv", "910B2")[0][0].sparse_mode == 1


@pytest.mark.parametrize(("name", "soc"), [("small_norms.csv", "A3"), ("short_rows.csv", "910B2")])
def test_stock_vector_kernels_are_near_their_profiles(name, soc):
    for kernel in case(name, soc)[1].kernels:
        assert kernel.baseline == "stand-in"
        assert kernel.default_us == pytest.approx(kernel.measured_us, rel=0.3)


def test_a_baseline_far_under_the_profile_is_named():
    (op,), report = case("paged_decode_950.csv", "950DT_9582", kv_lens=[65536])
    (warning,) = report.warnings
    assert warning.startswith(op.label)
    assert f"{525.9 / report.default_us:.1f} times under the profile" in warning


def test_the_counters_of_the_950_give_no_clock_advice(caplog):
    case("clock_950.csv", "950DT_9582")
    assert not caplog.text
    with pytest.raises(tilefwk.InputError, match=r"32 cube cores, which suggests --soc 950"):
        case("clock_950.csv", None)


def test_unused_outputs_are_no_contradiction():
    (op,), _ = case("unused_outputs.csv")
    assert (op.op, op.inputs[0]) == ("AddRmsNormDynamicQuant", (32, 4096))


def test_mxfp8_is_an_fp8_matmul():
    (op,), _ = case("mxfp8_matmul.csv", "950DT_9582")
    assert (op.dtype[0], op.m, op.n, op.k, op.bias) == ("fp8", 512, 2048, 4096, False)
    assert op.weight_format == "FRACTAL_NZ"


def test_fractal_weights_may_show_their_plain_shape():
    (op,), _ = case("nz_with_plain_shape.csv", "910_9362")
    assert (op.dtype, op.m, op.n, op.k) == (("int8", "int4"), 16, 4096, 512)
    assert (len(op.group_tokens), op.weight_format) == (64, "FRACTAL_NZ")


def test_ops_near_known_ones_are_read():
    (norm, product, gate, rotary), _ = case("near_known_ops.csv")
    assert (norm.op, norm.inputs[0]) == ("AddRmsNorm", (16, 4096))
    assert (product.batch, product.m, product.n, product.k) == (16, 8, 128, 512)
    assert (gate.inputs[0], gate.dtype[0], gate.out_dtype) == ((8, 4096), "int32", "int8")
    assert (rotary.op, rotary.inputs[0]) == ("RotaryPositionEmbedding", (8, 1, 40, 128))


def test_a_database_is_a_profile():
    (product, add), _ = case("two_kernels.db", "910B2")
    assert (product.m, product.n, product.k, product.measured_us) == (16, 1024, 4096, 14.5)
    assert (add.op, add.measured_us) == ("Add", 2.25)


def test_a_real_decode_profile_is_covered_and_estimated_closely(tmp_path):
    path = shared("data/profiles/p11_moe_mla_decode_a3_kernel_details.csv")
    workload = tilefwk.load(path, "A3", kv_lens=[4096])
    kernels = tilefwk.estimate(workload).kernels
    assert sum(k.count * k.measured_us for k in kernels) >= 0.9 * workload.profile.ai_core_us
    assert median(abs(k.default_us / k.measured_us - 1) for k in kernels) <= 0.2
    assert all(kernel.bound_us <= kernel.measured_us for kernel in kernels)
    assert workload.profile.total_us == pytest.approx(89_632.564 - 33_866.160 / 2, abs=1e-3)
    assert len(workload.profile.launches.steps) == 5
    write_workload(workload, tmp_path / "p11.yaml")
    copy = tilefwk.load(tmp_path / "p11.yaml")
    assert [op.identity() for op in copy.ops] == [op.identity() for op in workload.ops]
