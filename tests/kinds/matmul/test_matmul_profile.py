import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.reference import shared
from tilefwk.base.errors import InputError
from tilefwk.kinds.matmul.profile import from_profile
from tilefwk.kinds.profiled import ProfiledKernel, Slot
from tilefwk.workload import load

OMITTED = Slot((), None)


def nd(*shape, dtype="fp16"):
    return Slot(shape, dtype)


def nz(*shape, dtype="fp16"):
    return Slot(shape, dtype, "FRACTAL_NZ")


def infer(op_type, *slots):
    return from_profile(ProfiledKernel(op_type, slots[:-1], slots[-1:]))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 5000), min_size=3, max_size=3, unique=True),
    st.booleans(),
    st.booleans(),
)
def test_distinct_sizes_give_the_transposes_away(sizes, trans_a, trans_b):
    m, n, k = sizes
    op = infer(
        "MatMulV3", nd(k, m) if trans_a else nd(m, k), nd(n, k) if trans_b else nd(k, n), nd(m, n)
    )
    assert (op.m, op.n, op.k, op.trans_a, op.trans_b, op.assumed) == (*sizes, trans_a, trans_b, ())


def test_a_square_operand_is_a_stated_guess():
    linear = infer("MatMulV2", nd(32, 1024), nd(1024, 1024), nd(1024), nd(32, 1024))
    assert (linear.trans_b, linear.bias) == (True, True)
    assert linear.assumed == ("B is square, and taken as transposed",)
    op = infer("MatMulV2", nd(4096, 4096), nd(4096, 1024), nd(4096, 1024))
    assert op.assumed == ("A is square, and taken as not transposed",)


@pytest.mark.parametrize(
    ("a", "b", "shared_operand", "guesses"),
    [
        ((2, 3), (2, 3), "none", 0),
        ((2, 3), (), "b", 0),
        ((1,), (2, 3), "a", 0),
        ((2, 3), (2, 1), "none", 1),
    ],
)
def test_batches_broadcast(a, b, shared_operand, guesses):
    op = infer("BatchMatMulV2", nd(*a, 8, 16), nd(*b, 16, 32), nd(2, 3, 8, 32))
    assert (op.batch, op.shared, len(op.assumed)) == (6, shared_operand, guesses)


def test_fractal_weights_take_their_true_sizes_from_the_other_tensors():
    a, b, scale = nd(5, 100, dtype="int8"), nz(7, 7, 16, 32, dtype="int8"), nd(200, dtype="fp32")
    op = infer("QuantBatchMatmulV3", a, b, scale, OMITTED, OMITTED, nd(5, 200, dtype="bf16"))
    assert (op.m, op.n, op.k, op.trans_b, op.bias) == (5, 200, 100, False, False)
    assert (op.weight_format, op.out_dtype, op.scaled) == ("FRACTAL_NZ", "bf16", True)


def test_a_row_that_is_all_fractal_says_how_it_is_timed():
    op = infer("MatMul", nz(63, 2, 16, 16), nz(256, 2, 16, 16), nz(256, 63, 16, 16))
    assert (op.m, op.n, op.k, op.trans_a) == (1008, 4096, 32, True)
    assert "timed as ND" in op.assumed[0]


def test_unknown_tokens_per_expert_are_spread_evenly():
    op = infer("GroupedMatmul", nd(10, 64), nd(4, 64, 32), nd(0), nd(10, 32))
    assert (op.group_tokens, op.bias) == ((3, 3, 2, 2), False)
    assert "spread evenly" in op.assumed[0]


def test_l2_is_warm_only_where_fresh_activations_outweigh_the_weights():
    prefill = infer("MatMul", nd(4096, 512), nd(512, 1024), nd(4096, 1024))
    decode = infer("MatMul", nd(4, 512), nd(512, 1024), nd(4, 1024))
    gradient = infer("MatMul", nd(4096, 1024), nd(4096, 512), nd(1024, 512))
    assert (prefill.l2, decode.l2, gradient.l2) == ("warm", "cold", "cold")


def test_gemm_says_how_its_addend_is_timed():
    assert "as a bias" in infer("Gemm", nd(8, 16), nd(16, 32), nd(8, 32), nd(8, 32)).assumed[0]


def test_other_ops_are_left_to_other_kinds():
    assert infer("MatmulAllReduce", nd(8, 16), nd(16, 32), nd(8, 32)) is None


@pytest.mark.parametrize(
    ("op_type", "slots", "reason"),
    [
        ("MatMul", (nd(8, 16), nd(17, 32), nd(8, 32)), "contradict"),
        ("MatMul", (nd(8, 16), nd(16, 32), nd(31), nd(8, 32)), "bias of 31"),
        ("MatMul", (nd(8, 16), nz(3, 1, 16, 16), nd(8, 32)), "contradict"),
        ("BatchMatMul", (nd(2, 8, 16), nd(3, 16, 32), nd(3, 8, 32)), "batches"),
        ("BatchMatMul", (nd(8, 16), nd(16, 32), nd(3, 8, 32)), "batches"),
        ("MatMul", (nd(8, 16), nd(8, 32)), "both operands"),
        ("MatMul", (nd(8, 16), nd(16, 32), OMITTED), "no output shape"),
        ("MatMul", (nd(8, 16, dtype=None), nd(16, 32), nd(8, 32)), "dtypes"),
        ("MatMul", (nd(16), nd(16, 32), nd(1, 32)), "not a matrix"),
        ("GroupedMatmul", (nd(64, 8), nd(64, 32), nd(4, 8, 32)), "over rows"),
        ("GroupedMatmul", (nd(8, 16), nd(10**9, 16, 32), nd(8, 32)), "experts"),
    ],
)
def test_an_unusable_row_is_refused_with_its_reason(op_type, slots, reason):
    with pytest.raises(InputError, match=reason):
        infer(op_type, *slots)


def test_every_matmul_of_a_training_step_is_read():
    workload = load(shared("data/profiles/p01_llm_train_cann83_kernel_details.csv"), "910B4")
    assert sum(op.count for op in workload.ops if op.kind == "matmul") == 336


def test_the_matmuls_of_an_edited_profile_are_refused():
    workload = load(shared("data/profiles/p03_flash_attention_edited_kernel_details.csv"), "910B3")
    refused = [row for row in workload.skipped if row.op.startswith("MatMul")]
    assert sum(row.count for row in refused) == 12
    assert all("contradict" in row.reason for row in refused)
