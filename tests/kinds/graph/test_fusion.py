from importlib.resources import files

import pytest

from support.graphs import chain, make_graph, target
from tilefwk.base.limits import MAX_GRAPH_NODES
from tilefwk.kinds.graph.kernels import fuse, unfused
from tilefwk.workload import load


def names(graph, soc="910B2", **settings):
    return [kernel.name for kernel in fuse(graph, target(soc, **settings)).kernels]


def test_a_chain_becomes_one_kernel_that_writes_only_its_result():
    graph = make_graph("s = Add x y; out = Sigmoid s")
    (kernel,) = fuse(graph, target()).kernels
    assert ([node.op for node in kernel.nodes], len(kernel.outputs)) == (["Add", "Sigmoid"], 1)
    assert unfused(graph, target()).dependencies == ((), (0,))


def test_max_fused_loop_ops_cuts_a_loop():
    graph = make_graph(chain(5))
    assert len(names(graph, max_fuse_rounds=0)) == 1
    assert names(graph, max_fuse_rounds=0, max_fused_loop_ops=2) == ["n1+n2", "n3+n4", "n5"]


def test_max_fused_loop_loads_cuts_a_loop():
    graph = make_graph("a = Add p q; b = Add a r; c = Add b s; d = Add c t")
    assert names(graph, max_fuse_rounds=0) == ["a+b+c", "d"]
    assert names(graph, max_fuse_rounds=0, max_fused_loop_loads=15) == ["a+b+c+d"]


def test_a_node_past_a_limit_has_its_inputs_written_and_else_stays_unfused():
    graph = make_graph("a = AddN p q r; b = AddN s t u; c = Add a b")
    assert names(graph, max_fuse_rounds=0) == ["a", "b", "c"]
    assert names(make_graph("a = AddN p q r s t; b = Relu a")) == ["a", "b"]


def test_max_k_for_vectorize_mm_moves_a_matrix_vector_product_to_the_vector_cores():
    def kinds(k, n=1, **settings):
        graph = make_graph("c = MatMul a b", shapes={"a": [64, k], "b": [k, n]})
        return [kernel.kind for kernel in fuse(graph, target(**settings)).kernels]

    assert kinds(256) == ["vector"]
    assert kinds(257) == kinds(256, max_k_for_vectorize_mm=32) == kinds(8, n=2) == ["matmul"]


def test_recomputation_threshold_inlines_a_shared_result_but_never_an_exp():
    text = "g = Tanh row; a = Add x g; b = Mul y g"
    options = {"outputs": "a b", "shapes": {"row": [40], "y": [8, 40]}}
    assert names(make_graph(text, **options)) == ["g", "a", "b"]
    assert names(make_graph(text, **options), recomputation_threshold=2) == ["g+a", "g+b"]
    with_exp = make_graph(text.replace("Tanh", "Exp"), **options)
    assert names(with_exp, recomputation_threshold=2) == ["g", "a", "b"]


def test_max_fuse_rounds_limits_the_passes():
    # `out` loops over more than `e` does, so it can join only once `e` is part of the reduction.
    text = "total = ReduceSum x; e = Exp total; out = Mul x e"
    graph = make_graph(text, total={"axis": 1, "keep_dims": True})
    assert names(graph, max_fuse_rounds=0) == ["total", "e", "out"]
    assert names(graph, max_fuse_rounds=1) == ["total+e", "out"]
    assert names(graph) == ["total+e+out"]


def test_max_proximity_keeps_distant_siblings_apart():
    graph = make_graph("a = Relu x; far = Softmax y; b = Neg x", outputs="a far b")
    assert names(graph) == ["a+b", "far"]
    assert names(graph, max_proximity=1) == ["a", "far", "b"]


def test_max_fusion_size_counts_loads_and_stores():
    graph = make_graph("a = Exp x; b = Exp a")
    assert names(graph, max_fusion_size=6) == ["a+b"]
    assert names(graph, max_fusion_size=5) == ["a", "b"]
    assert len(names(make_graph(chain(12)), max_fusion_size=4)) == 3


def test_the_pair_that_shares_most_bytes_merges_first():
    text = "a = Add x row; b = Mul y row; c = Sub y z"
    graph = make_graph(text, outputs="a b c", shapes={"row": [40]})
    assert names(graph, max_fusion_size=8) == ["a", "b+c"]


def test_the_input_limit_depends_on_the_chip():
    graph = make_graph("; ".join(f"n{i + 1} = Add n{i} x{i}" for i in range(11)))
    assert len(names(graph, "910B2")) == 2
    assert len(names(graph, "Ascend950PR_9589")) == 1


def test_siblings_may_write_13_gib_together():
    def siblings(rows):
        return names(make_graph("a = Relu x; b = Neg x", "a b", {"x": [rows, 2**20]}))

    assert (siblings(1664), siblings(1665)) == (["a+b"], ["a", "b"])


def test_a_reduction_takes_producers_and_three_followers_but_no_sibling_or_reduction():
    start = "e = Exp x; n0 = ReduceSum e; "
    assert len(names(make_graph(start + chain(3), n0={"axis": 1}))) == 1
    assert names(make_graph(start + chain(4), n0={"axis": 1})) == ["e+n0", "n1+n2+n3+n4"]
    assert names(make_graph("a = ReduceSum x; b = Relu x", outputs="a b")) == ["a", "b"]
    assert names(make_graph("a = ReduceSum x; b = ReduceMax a", a={"axis": 1})) == ["a", "b"]


@pytest.mark.parametrize(
    ("shape", "axis", "kernels"), [([64, 4096], 1, 1), ([64, 4096], 0, 2), ([2, 2**20], 1, 2)]
)
def test_a_reduction_is_spread_back_in_its_kernel_only_if_rows_fit_in_ub(shape, axis, kernels):
    mean = {"axis": axis, "keep_dims": True}
    graph = make_graph("m = ReduceMean x; d = Sub x m", shapes={"x": shape}, m=mean)
    assert len(names(graph)) == kernels


@pytest.mark.parametrize(
    ("middle", "attributes", "expected"),
    [
        ("Softmax a", {}, ["a", "m", "b"]),
        ("MatMul a w", {}, ["a", "m", "b"]),
        ("Reshape a", {"shape": [1, 24, 40]}, ["a", "b"]),
    ],
)
def test_nothing_fuses_through_or_around_a_stock_kernel_or_a_view(middle, attributes, expected):
    text = f"a = Relu x; m = {middle}; b = Add a m"
    assert names(make_graph(text, shapes={"w": [40, 40]}, m=attributes)) == expected


def test_a_kernel_is_warm_if_its_input_was_just_written():
    def states(text, rows):
        graph = make_graph(text, outputs="b c", shapes={"x": [rows, 1024], "y": [rows, 1024]})
        return [kernel.l2 for kernel in unfused(graph, target()).kernels]

    text = "a = Relu x; b = Relu y; c = Relu a"
    assert states(text, 64) == ["cold", "cold", "warm"]
    assert states(text, 2**16) == ["cold", "cold", "cold"]  # `b` has pushed `a` out


@pytest.mark.parametrize("source", ["n{}", "n0"])
def test_the_largest_graph_fuses(source):
    count = MAX_GRAPH_NODES
    text = "; ".join(f"n{i + 1} = Exp {source.format(i)}" for i in range(count))
    graph = make_graph(text, outputs=" ".join(f"n{i + 1}" for i in range(count)))
    kernels = fuse(graph, target()).kernels
    assert sum(len(kernel.nodes) or 1 for kernel in kernels) == count
    assert len(kernels) < count / 20


def test_the_transformer_block_fuses_its_norms_and_its_gate():
    (graph,) = load(str(files("tilefwk") / "examples" / "transformer-block.yaml")).ops
    assert {"residual1+square2+mean2", "silu+gated", "attention"} <= set(names(graph))
    assert len(names(graph)) < len(unfused(graph, target()).kernels)
