"""Vector kernels: elementwise ops, reductions, row-wise ops, data movement, and fusions of them.

table, primitives     each op as a formula over instructions
names                 the other names that an op goes by
shapes, record        attributes and output tensors; the workload's fields
tracing, kernel       one op or a fused graph as loads, steps and stores; its miniature
layout, buffers       the rows x cols plane that tiles cut; their bytes in the UB
baseline, att, grid   the default tiling, the vendor's solver behind it; what searches try
plan, work, cost      tiles dealt to blocks; what that asks of a core; its time
template              all of these behind the template protocol
torch_call            the function of torch that runs an op's stock kernel
"""

from tilefwk.kinds.registry import OpKind
from tilefwk.kinds.vector.constants import MODEL
from tilefwk.kinds.vector.names import find_op
from tilefwk.kinds.vector.profile import from_profile
from tilefwk.kinds.vector.record import VectorOp, infer_op
from tilefwk.kinds.vector.shapes import Inferred
from tilefwk.kinds.vector.table import OPS
from tilefwk.kinds.vector.template import VectorTemplate
from tilefwk.kinds.vector.torch_call import torch_call

KIND = OpKind(VectorOp, {0: VectorTemplate}, MODEL, from_profile, torch_call=torch_call)

__all__ = ["KIND", "OPS", "Inferred", "VectorOp", "find_op", "infer_op"]
