"""The tokens of each expert of a profiled grouped matmul, which no profile records.

The op follows from the shapes alone, as the stock kernel's tiling does, so its key is the same in
every profile. Under expert parallelism most rows are an empty part of a buffer. The row's times
then give `work_share`, which scales what is simulated and is in no key.
"""

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_EXPERTS
from tilefwk.kinds.matmul.cost import roofline_us
from tilefwk.kinds.matmul.problem import GroupedProduct
from tilefwk.kinds.matmul.record import MatmulOp
from tilefwk.kinds.profiled import ProfiledKernel

_COUNTER_SLACK = 1.05
_USUAL_SHARE_OF_ROOFLINE = 0.7  # that matmuls of a few rows reach in real profiles


def with_even_groups(op: MatmulOp, experts: int) -> MatmulOp:
    """Spread the rows of a plain product evenly over the experts."""
    if not 1 <= experts <= MAX_EXPERTS:
        raise InputError(f"the weights hold {experts} experts, not from 1 to {MAX_EXPERTS}")
    each, extra = divmod(op.m, experts)
    groups = [each + (expert < extra) for expert in range(experts)]
    notes = [f"tokens per expert are not recorded: {op.m} spread evenly over {experts}"]
    assumed = (*op.assumed, *notes) if experts > 1 else op.assumed
    return MatmulOp.parse(op.model_dump() | {"group_tokens": groups, "assumed": assumed})


def with_work_share(op: MatmulOp, kernel: ProfiledKernel) -> MatmulOp:
    """Say how much of its work the kernel did, if it was too fast to have done all."""
    chip, duration_us = kernel.chip, kernel.duration_us
    if not (chip and duration_us and kernel.most_macs and op.m * op.n * op.k):
        return op
    product = GroupedProduct.of(op, chip.cube_cores)
    full_us = roofline_us(product, chip)
    most_rows = kernel.most_macs * product.macs_against_fp16 / (op.n * op.k)
    if op.m <= _COUNTER_SLACK * most_rows and full_us <= duration_us:
        return op
    least_us = max(kernel.mac_us or 0.0, _USUAL_SHARE_OF_ROOFLINE * duration_us)
    share = min(least_us, duration_us, full_us) / full_us
    guess = (
        f"the {op.m} rows are a buffer's capacity: the profile's times allow about {share:.0%} of "
        "that work, and the simulated times are scaled to it"
    )
    return op.model_copy(update={"work_share": share, "assumed": (guess, *op.assumed)})
