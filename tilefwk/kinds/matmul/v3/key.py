"""A product as the bank's key names it, and back."""

from collections.abc import Iterator
from itertools import product

from tilefwk.base.arithmetic import round_up
from tilefwk.base.errors import InputError
from tilefwk.kinds.bank_file import USUAL_KEY, BankRecord
from tilefwk.kinds.matmul.problem import FRACTAL
from tilefwk.kinds.matmul.record import V3, MatmulOp
from tilefwk.kinds.matmul.v3.knowledge import Knowledge
from tilefwk.kinds.matmul.v3.reach import k_unit

_FP32, _FP16_OR_BF16 = 0, 1
_ND, _FRACTAL_NZ = 2, 29


def record_for(op: MatmulOp, knowledge: Knowledge) -> BankRecord:
    sizes = {"m": round_up(op.m, FRACTAL), "n": round_up(op.n, FRACTAL)}
    sizes["k"] = round_up(op.k, k_unit(op))
    dtype = _FP32 if op.out_dtype == "fp32" else _FP16_OR_BF16
    info = USUAL_KEY | sizes | dict.fromkeys(("a_dtype", "b_dtype", "out_dtype"), dtype)
    info |= {f"{axis}_align_flag": size == getattr(op, axis) for axis, size in sizes.items()}
    info |= {"trans_a_flag": op.trans_a, "trans_b_flag": op.trans_b, "bias_flag": op.bias}
    info["b_format"] = _FRACTAL_NZ if op.weight_format == "FRACTAL_NZ" else _ND
    return BankRecord(info, knowledge._asdict())


def op_from_record(record: BankRecord) -> MatmulOp:
    """A product that looks this record up, pinned to it: in fp16 for a 16-bit key, and with one
    less than the key's size along an unaligned axis."""
    info = record.info
    sizes = {axis: info[axis] - (not info[f"{axis}_align_flag"]) for axis in "mnk"}
    summed, unit = record.knowledge["singleCoreK"], 8 if info["a_dtype"] == _FP32 else 16
    if not info["k_align_flag"] and info["k"] - unit < summed < info["k"]:
        sizes["k"] = summed
    switches = {name: bool(info[f"{name}_flag"]) for name in ("trans_a", "trans_b", "bias")}
    op = MatmulOp.parse(
        {
            "dtype": "fp32" if info["a_dtype"] == _FP32 else "fp16",
            "weight_format": "FRACTAL_NZ" if info["b_format"] == _FRACTAL_NZ else "ND",
            "operator": V3,
            "tiling": dict(record.knowledge),
            **sizes,
            **switches,
        }
    )
    if not op.suits_v3 or record_for(op, Knowledge(**record.knowledge)).key != record.key:
        raise InputError("its key has types, formats or sizes that tilefwk does not write")
    return op


def sizes_of_the_key(op: MatmulOp) -> list[dict[str, int]]:
    """List every m and n that the bank cannot tell from the op's own."""

    def alike(size: int) -> range:
        top = round_up(size, FRACTAL)
        return range(size, size + 1) if size == top else range(top - FRACTAL + 1, top)

    return [{"m": m, "n": n} for m, n in product(alike(op.m), alike(op.n))]


def sharing_the_key(op: MatmulOp) -> Iterator[MatmulOp]:
    return (op.model_copy(update=sizes) for sizes in sizes_of_the_key(op))
