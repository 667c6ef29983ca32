"""Small graphs for tests, written as text: `s = Add x y; out = Relu s`."""

from hypothesis import strategies as st

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.hardware import find_chip
from tilefwk.cache.key import canonical_json, digest
from tilefwk.kinds.graph.kernels import fuse
from tilefwk.kinds.graph.tasks import encode_graph
from tilefwk.kinds.registry import parse_op, template_for
from tilefwk.kinds.target import Target

SHAPE = [24, 40]


def target(soc="910B2", **settings):
    return Target(find_chip(soc), AutoFuseConfig(**settings))


def graph_fields(text, outputs=None, shapes=None, dtype="fp32", **attributes):
    """Names that no node defines are inputs. `attributes` are by node; the last is the output."""
    nodes = []
    for statement in text.split(";"):
        name, _, op, *inputs = statement.split()
        nodes.append({"name": name, "op": op, "inputs": inputs, **attributes.get(name, {})})
    defined = {node["name"] for node in nodes}
    read = [name.partition(":")[0] for node in nodes for name in node["inputs"]]
    inputs = {
        name: {"shape": (shapes or {}).get(name, SHAPE), "dtype": dtype}
        for name in read
        if name not in defined
    }
    outputs = outputs.split() if outputs else [nodes[-1]["name"]]
    return {"kind": "graph", "inputs": inputs, "nodes": nodes, "outputs": outputs}


def make_graph(*arguments, **options):
    return parse_op(graph_fields(*arguments, **options))


def chain(length, op="Relu"):
    return "; ".join(f"n{i + 1} = {op} n{i}" for i in range(length))


def compiled(graph, for_target):
    """The blobs of the fused graph, and the default launch and its simulation by hash."""
    kernel_graph = fuse(graph, for_target)
    hashes = [digest(canonical_json(kernel.identity())) for kernel in kernel_graph.kernels]
    launches, simulations = {}, {}
    for name, kernel in dict(zip(hashes, kernel_graph.kernels, strict=True)).items():
        template = template_for(kernel, for_target)
        launches[name] = template.launch(template.default_tiling())
        simulations[name] = template.simulate(launches[name])
    return encode_graph(kernel_graph, hashes), launches, simulations


_NODES = [
    *((op, 1, {}) for op in ("Relu", "Neg", "Tanh", "Exp", "Sigmoid", "Softmax")),
    *((op, 2, {}) for op in ("Add", "Mul", "Sub", "Maximum", "Add", "Mul")),
    *(("ReduceSum", 1, {"axis": axis, "keep_dims": True}) for axis in (0, -1)),
    *(("ReduceMax", 1, {"axis": axis}) for axis in (0, -1)),
    ("Transpose", 1, {}),
    ("Reshape", 1, {"shape": [-1, 1]}),
    ("MatMul", 2, {}),
]


@st.composite
def graphs(draw):
    """Tensors are square, so that an op along the wrong axis would still find shapes that fit."""
    shapes = {"x": [6, 6], "y": [6, 6], "row": [6], "column": [6, 1], "one": []}
    inputs = {name: {"shape": shape, "dtype": "fp32"} for name, shape in shapes.items()}
    fields = {"kind": "graph", "inputs": inputs}
    nodes, names = [{"name": "first", "op": "Add", "inputs": ["x", "y"]}], [*shapes, "first"]
    for index in range(draw(st.integers(1, 16))):
        op, count, attributes = draw(st.sampled_from(_NODES))
        recent_or_any = st.sampled_from(names[-2:]) | st.sampled_from(names)
        node = {"name": f"n{index}", "op": op, **attributes}
        node["inputs"] = [draw(recent_or_any) for _ in range(count)]
        outputs = [*names[len(shapes) :], node["name"]]
        try:
            parse_op(fields | {"nodes": [*nodes, node], "outputs": outputs})
        except ValueError:
            continue
        nodes.append(node)
        names.append(node["name"])
    read = {name for node in nodes for name in node["inputs"]}
    outputs = [
        each["name"] for each in nodes if each["name"] not in read or draw(st.integers(0, 5)) == 5
    ]
    return parse_op(fields | {"nodes": nodes, "outputs": outputs})
