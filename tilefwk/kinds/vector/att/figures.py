"""The vendor's cost figures, in cycles on one core.

They are from hicann/ge d7c71aac: V1 (perf_param_v1.cpp) is for A2 and A3, V2 for the 950.
"""

from dataclasses import dataclass

from tilefwk.base.dtypes import dtype_bits


@dataclass(frozen=True, slots=True)  # its fields read twice as fast as a NamedTuple's
class Bandwidth:
    """One of B cores moves `base + shared / B` bytes a cycle."""

    base: float
    shared: float


V1_SMALL_LOAD = Bandwidth(7.9052, 7.31)
V1_LARGE_LOAD = Bandwidth(9.9074, 15.896)
V1_STORE = Bandwidth(9.96, 3.79)
V2_SMALL_LOAD = Bandwidth(13.1355, 6.4088)
V2_LARGE_LOAD = Bandwidth(11.8292, 6.6155)
V2_STORE = Bandwidth(11.774, 10.265)

# Cycles per element and per call, for fp16 and then for fp32.
_LINEAR = {
    "Abs": (0.0077, 20.0153, 0.0147, 20.0592),
    "Add": (0.0103, 22.2173, 0.0206, 23.2225),
    "Adds": (0.0071, 22.0938, 0.0141, 22.0936),
    "And": (0.0107, 17.1393, 0.0112, 17.5611),
    "Brcb": (0.0074, 13.0572, 0.0146, 13.0732),
    "Compare": (0.0155, 21.034, 0.031, 21.0316),
    "CompareScalar": (0.0084, 21.9204, 0.016, 21.9749),
    "Copy": (0.0078, 13.0049, 0.0157, 12.9966),
    "Div": (0.046, 29.1233, 0.0454, 29.0892),
    "Duplicate": (0.0078, 16.9993, 0.0156, 16.9965),
    "Erf": (0.6996, 478.4175, 0.6038, 458.2933),
    "Exp": (0.0311, 28.0144, 0.0307, 28.0376),
    "Gather": (0.1873, 17.0248, 0.1875, 15.0),
    "Max": (0.0111, 20.12, 0.0215, 20.1333),
    "Maxs": (0.0071, 20.0912, 0.0141, 20.0887),
    "Min": (0.0111, 20.1104, 0.0215, 20.1271),
    "Mins": (0.0071, 20.0896, 0.0142, 20.0876),
    "Mul": (0.011, 23.1243, 0.0206, 23.2291),
    "Muls": (0.0071, 23.1006, 0.0142, 23.0966),
    "Neg": (0.0071, 23.1006, 0.0142, 23.0966),
    "Or": (0.0132, 12.4018, 0.0132, 12.4018),
    "Reciprocal": (0.0078, 21.0076, 0.0146, 21.0639),
    "ReduceMax": (0.0547, 21.0027, 0.1094, 20.0051),
    "ReduceMin": (0.0547, 21.0056, 0.1094, 20.0068),
    "ReduceSum": (0.0547, 35.0021, 0.1094, 32.0029),
    "Relu": (0.0077, 20.0173, 0.0154, 20.0189),
    "Rsqrt": (0.0071, 21.097, 0.0143, 21.0979),
    "Select": (0.0118, 45.9656, 0.0229, 43.9906),
    "Sign": (0.0855, 119.0821, 0.1701, 119.0656),
    "Sqrt": (0.0312, 29.0056, 0.0313, 28.9961),
    "Sub": (0.0107, 22.1226, 0.0213, 22.1254),
    "Tanh": (0.1976, 181.6919, 0.157, 153.9298),
}
_CASTS = {
    ("fp16", "fp32"): (0.0147, 20.1204),
    ("fp32", "fp16"): (0.0087, 20.4393),
    ("fp16", "uint8"): (0.0083, 19.9408),
    ("uint8", "fp16"): (0.0102, 46.512),
    ("int64", "int32"): (0.0332, 18.869),
}
# The vendor charges these one cycle a call, whatever their size.
_ONE_CYCLE = frozenset(
    {"Ln", "Sigmoid", "TrueDiv", "FloorDiv", "Pow", "Gelu", "LeakyRelu", "Concat", "Transpose"}
    | {"Pad", "Xor", "ReduceMean", "ReduceProd", "ReduceAny", "ReduceAll"}
)

# V2's latency and issue cycles, for fp16, fp32 and integers.
_ISSUED = {
    **dict.fromkeys(("Add", "Sub"), ((4, 1), (4, 1), (4, 2))),
    **dict.fromkeys(("Mul", "Muls"), ((5, 1), (5, 1), (5, 2))),
    **dict.fromkeys(("Abs", "Neg"), ((2, 1), (2, 1), (4, 2))),
    **dict.fromkeys(("Div", "TrueDiv", "Sqrt"), ((19, 8), (14, 4), (14, 4))),
    **dict.fromkeys(("Relu", "LeakyRelu"), ((2, 1),) * 3),
    **dict.fromkeys(("Max", "Min", "Maxs", "Mins", "And", "Or", "Xor"), ((3, 1),) * 3),
    **dict.fromkeys(("Compare", "CompareScalar", "Select"), ((3, 1),) * 3),
    "Adds": ((4, 2),) * 3,
    "Cast": ((5, 2), (5, 2), (4, 2)),
    "Duplicate": ((8, 1),) * 3,
    "Exp": ((18, 8), (13, 4), (13, 4)),
    "Ln": ((20, 8), (15, 4), (15, 4)),
    "ReduceSum": ((21, 1), (19, 1), (13, 1)),
}
_ISSUED_AS = {"Rsqrt": ("Sqrt", "Div", "Select"), "Reciprocal": ("Duplicate", "Div")}

INSTRUCTIONS = frozenset({*_LINEAR, *_ONE_CYCLE, *_ISSUED})
"""Every name that an `Instruction` may have."""

TRADE_OFF_INSTRUCTIONS = frozenset(
    {"ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceAny", "ReduceAll", "Pow"}
)
"""On V1, any of these turns the trade-off between UB and cores on."""


def linear_cycles(name: str, dtype: str, to_dtype: str | None = None) -> tuple[float, float]:
    """Cycles per element and per call."""
    if name == "Cast":
        target = to_dtype or dtype
        nearest = _CASTS.get((_table_dtype(dtype), _table_dtype(target)), (0.0, 0.0))
        return _CASTS.get((dtype, target), nearest)
    if name in _ONE_CYCLE:
        return 0.0, 1.0
    if (name, dtype) in (("Muls", "int32"), ("Neg", "int32")):
        return 0.018, 20.7457
    row = _LINEAR[name]
    return row[2:] if _table_dtype(dtype) == "fp32" else row[:2]


def issued_cycles(name: str, dtype: str) -> list[tuple[int, int]]:
    """V2's latency and issue cycles for each machine instruction; none if it is priced as in V1."""
    column = 2 if "int" in dtype else 1 if _table_dtype(dtype) == "fp32" else 0
    return [_ISSUED[part][column] for part in _ISSUED_AS.get(name, (name,)) if part in _ISSUED]


def _table_dtype(dtype: str) -> str:
    return "fp32" if dtype_bits(dtype) >= 32 else "fp16"
