"""Matrix products on the cube cores: plain, batched, quantised and grouped."""

from tilefwk.kinds.matmul.constants import MODEL
from tilefwk.kinds.matmul.profile import from_profile
from tilefwk.kinds.matmul.record import MatmulOp
from tilefwk.kinds.matmul.template import GroupedTemplate
from tilefwk.kinds.matmul.torch_call import torch_call
from tilefwk.kinds.matmul.v3.key import op_from_record
from tilefwk.kinds.matmul.v3.template import BankTemplate, OwnKernelTemplate
from tilefwk.kinds.registry import OpKind

KIND = OpKind(
    MatmulOp,
    {0: GroupedTemplate, 1: BankTemplate, 2: OwnKernelTemplate},
    MODEL,
    from_profile,
    from_bank_record=op_from_record,
    row_alignment_bytes=512,  # a cache line
    torch_call=torch_call,
)

__all__ = ["KIND", "MatmulOp"]
