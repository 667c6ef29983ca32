"""Workload fields for any op of the vector table."""

from math import prod

from tilefwk.kinds.vector.table import OPS


def op_fields(name, shape, dtype="fp32", axis=-1):
    """The op on tensors of this shape. Norms ignore `axis`; halved axes must be even."""
    definition, shape = OPS[name], list(shape)
    form, names = definition.form, list(definition.parameters)
    fields = {"kind": "vector", "op": name, "dtype": dtype, "inputs": [shape] * len(names)}
    if form in ("reduce", "softmax", "halves", "concat", "split"):
        fields["axis"] = axis
    if definition.is_variadic:
        fields["inputs"] = [shape] * 3
    elif form == "norm":
        by_row, by_col = [*shape[:-1], 1], shape[-1:]
        special = {"rstd": by_row, "mu": by_row, "gamma": by_col, "beta": by_col}
        fields["inputs"] = [special.get(each, shape) for each in names]
    elif form == "channels":
        fields["inputs"] = [shape, shape[1:2], shape[1:2]]
    elif form == "dropout":
        fields |= {"inputs": [shape, [prod(shape) // 8 + 1]], "dtype": [dtype, "uint8"]}
    elif name in ("SwiGluGrad", "DequantSwigluQuant"):
        half = list(shape)
        half[axis] //= 2
        fields["inputs"] = [half, shape] if name == "SwiGluGrad" else [shape, shape, half, half]
    elif form == "expand":
        fields |= {"inputs": [] if name == "Fill" else [[1, *shape[1:]]], "shape": shape}
    elif form == "slice":
        fields |= {"shape": [size // 2 for size in shape], "offsets": [size // 3 for size in shape]}
    return fields
