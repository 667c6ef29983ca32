"""The template contract on generated ops and fused graphs, on both chip families."""

import sys

import numpy as np
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from support.template_contract import (
    assert_computes_the_right_thing,
    assert_keeps_contract,
    make_template,
)
from support.vector_ops import op_fields
from tilefwk.base.errors import InputError
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.vector import infer_op
from tilefwk.kinds.vector.buffers import most_fitting
from tilefwk.kinds.vector.table import OPS

quick = settings(
    max_examples=80,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
socs = st.sampled_from(["910B2", "910B4", "950PR_9579"])
dtypes = st.sampled_from(["fp16", "bf16", "fp32", "fp64", "int8", "int64"])
SMALL = (0, 1, 1, 2, 3, 4, 6, 7, 10)
LARGE = (0, 1, 2, 14, 67, 128, 1021, 4096, 100_003)
STRUCTURED = [name for name, each in OPS.items() if each.form != "map"]


@st.composite
def single_ops(draw, sizes):
    name = draw(st.sampled_from(STRUCTURED) | st.sampled_from(list(OPS)))
    form = OPS[name].form
    shape = draw(st.lists(st.sampled_from(sizes), min_size=1 + (form == "channels"), max_size=4))
    assume(np.prod(np.maximum(shape, 1), dtype=float) < 2**37)
    axes = st.integers(0, len(shape) - 1)
    axis = draw(axes)
    if form in ("halves", "split"):
        shape[axis] *= 2
    if form == "reduce":
        axis = draw(st.lists(axes, min_size=1, unique=True))
    fields = op_fields(name, shape, draw(dtypes), axis) | {
        "l2": draw(st.sampled_from(["cold", "warm"]))
    }
    if form == "map":
        fields["inputs"] = [
            [draw(st.sampled_from([size, size, 1])) for size in shape] for _ in fields["inputs"]
        ]
    if form == "transpose":
        fields["perm"] = draw(st.permutations(range(len(shape))))
    return fields


@st.composite
def fused_ops(draw):
    shapes = st.sampled_from([[3, 4, 5], [3, 4, 5], [5], [4, 1], [3, 1, 5], [3, 4], [4, 5], []])
    inputs = [[3, 4, 5], *draw(st.lists(shapes, max_size=3))]
    known = {index: Tensor(tuple(shape), "fp16") for index, shape in enumerate(inputs)}
    axis = draw(st.sampled_from([[-1], [-2], [-3], [-3, -1], [-2, -1]]))
    nodes = []
    for index in range(draw(st.integers(2, 6))):
        op = draw(
            st.sampled_from(["Add", "Mul", "Tanh", "OnesLike", "ReduceSum", "ReduceMax", "Softmax"])
        )
        node = {"op": op} if OPS[op].form == "map" else {"op": op, "axis": axis}
        if OPS[op].form == "reduce":
            node["keep_dims"] = draw(st.booleans())
        sources = [draw(st.sampled_from(list(known)[::-1])) for _ in OPS[op].parameters]
        try:
            known[f"v{index}"] = infer_op(node, [known[each] for each in sources]).outputs[0]
        except InputError:
            continue
        nodes.append(node | {"name": f"v{index}", "inputs": sources})
    assume(nodes)
    outputs = draw(
        st.lists(st.sampled_from([node["name"] for node in nodes[::-1]]), min_size=1, unique=True)
    )
    return {
        "kind": "vector",
        "op": "Fused",
        "dtype": "fp16",
        "inputs": inputs,
        "nodes": nodes,
        "outputs": outputs,
    }


def node_by_node(fields, inputs):
    values = dict(enumerate(inputs))
    for node in fields["nodes"]:
        operands = [values[each] for each in node["inputs"]]
        alone = {key: value for key, value in node.items() if key != "name"}
        alone |= {"kind": "vector", "dtype": "fp16", "inputs": [each.shape for each in operands]}
        (values[node["name"]],) = make_template(alone).run_untiled(operands)
    return [values[name] for name in fields["outputs"]]


@quick
@given(single_ops(LARGE), socs)
def test_any_op_keeps_the_contract(fields, soc):
    assert_keeps_contract(make_template(fields, soc), count=2)


@quick
@given(single_ops(LARGE) | single_ops(SMALL))
def test_a_miniature_has_the_steps_of_its_op(fields):
    op = make_template(fields).op
    miniature, kernel = op.miniature(), op.kernel()
    assert (miniature.space, miniature.outputs) == (kernel.space, kernel.outputs)
    for small, step in zip(miniature.kernel.steps, kernel.steps, strict=True):
        assert (small.primitive, small.operands, small.dtype) == step[:3]
        assert tuple(miniature.sizes[place] for place in small.shape) == step.shape


def test_ops_that_differ_only_in_sizes_share_a_miniature():
    def kernel_of(shape):
        return make_template(op_fields("RmsNorm", shape)).op.miniature().kernel

    assert kernel_of([7, 4096]) is kernel_of([512, 128]) is not kernel_of([1, 128])


@quick
@given(single_ops(LARGE), st.booleans(), st.integers(1, 300), st.integers(0, 200_000))
def test_the_most_that_fits_does_and_one_more_does_not(fields, on_rows, other, limit):
    use = make_template(fields).ub_use
    most = most_fitting(use, on_rows, other, limit)

    def fits(size):
        return (use(size, other) if on_rows else use(other, size)) <= limit

    assert most == 0 or fits(most)
    assert most == sys.maxsize or not fits(most + 1)


@quick
@given(single_ops(SMALL), socs, st.integers(1, 60), st.integers(1, 4), st.integers(1, 5))
def test_any_pinned_tiling_computes_the_right_thing(fields, soc, blocks, tile_rows, tile_cols):
    template = make_template(fields, soc)
    tiling = pinned_tiling(
        template, {"block_dim": blocks, "tile_rows": tile_rows, "tile_cols": tile_cols}
    )
    launch = template.launch(tiling)
    assert template.faults(launch) == []
    assert template.simulate(launch).time_us >= template.bound_us()
    inputs = template.sample_inputs(np.random.default_rng(0))
    for got, wanted in zip(
        template.run_tiled(launch, inputs), template.run_untiled(inputs), strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-8, equal_nan=False)


@quick
@given(fused_ops(), socs)
def test_a_fused_kernel_computes_what_its_nodes_do_one_by_one(fields, soc):
    try:
        template = make_template(fields, soc)
    except InputError:
        assume(False)
    inputs = template.sample_inputs(np.random.default_rng(0))
    for got, wanted in zip(template.run_untiled(inputs), node_by_node(fields, inputs), strict=True):
        np.testing.assert_allclose(got, wanted, equal_nan=False, strict=True)
    assert_computes_the_right_thing(template)
    assert_keeps_contract(template, count=1)


@settings(quick, max_examples=20)
@given(single_ops(LARGE), socs)
def test_both_pgo_algorithms_get_legal_candidates(fields, soc):
    template = make_template(fields, soc)
    for_cores = template.tilings_for_cores(np.array([1, 7, template.core_count]))
    assert template.legal(for_cores).all()
    assert for_cores[:, 0].max() <= template.core_count
    tiles = np.unique(for_cores[for_cores[:, 3] == template.default_tiling()[3], 1:3], axis=0)
    assert template.tiles_fit(tiles).all()
    leaves = template.tilings_for_tiles(tiles)
    assert len(leaves) >= len(tiles)
    assert template.legal(leaves).all()
    assert np.isfinite(template.batch_time_us(leaves, template.constants)).all()
