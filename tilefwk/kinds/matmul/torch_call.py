"""A product as `torch.matmul` or `F.linear` runs it."""

from tilefwk.base.errors import InputError
from tilefwk.kinds.matmul.record import MatmulOp
from tilefwk.kinds.protocols import TorchCall

_PASSED = ("m", "n", "k", "trans_a", "trans_b", "bias", "weight_format")


def torch_call(op: MatmulOp) -> TorchCall:
    if not op.suits_v3:
        raise InputError("the harness runs only single fp16, bf16 and fp32 products")
    arguments = {name: getattr(op, name) for name in _PASSED}
    return TorchCall("product", arguments | {"dtype": op.out_dtype}, op)
