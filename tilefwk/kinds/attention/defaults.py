"""The baseline: the vendor's tiles and splitter, or a stand-in where it runs another kernel."""

from math import gcd

from tilefwk.base.arithmetic import ceil_div, round_up
from tilefwk.base.hardware import ARCH_950, ARCH_A2
from tilefwk.kinds.attention.order.dealing import has_stock_kernel
from tilefwk.kinds.attention.record import DECODE_TOKENS
from tilefwk.kinds.attention.space import MAX_FD_SLICE, MLA, TIMED, VENDOR, Settings, Shape
from tilefwk.kinds.batches import SparseMode


def is_vendor_rule(shape: Shape) -> bool:
    """Whether the stock kernel for this op is the one whose rule is published."""
    op, chip = shape.op, shape.chip
    return chip.npu_arch == ARCH_A2 and not op.training and not has_stock_kernel(op, chip)


def default_settings(shape: Shape, cores: int) -> Settings:
    fd_slice = min(MAX_FD_SLICE, shape.merge_rows // cores)  # 8 on every known chip
    if shape.chip.npu_arch == ARCH_950 and not shape.op.training and not shape.op.is_latent:
        stock = Settings(*_stock_950_tiles(shape), cores, TIMED, fd_slice)
        if shape.allows(stock):
            return stock
    if not is_vendor_rule(shape):
        return Settings(*_stand_in_tiles(shape, cores), cores, TIMED, fd_slice)
    if shape.kernel is MLA:
        return Settings(*_vendor_latent_tiles(shape, cores), cores, VENDOR, fd_slice)
    is_decode = shape.s1 <= DECODE_TOKENS and not shape.op.is_packed
    return Settings(*_vendor_grouped_tiles(shape, is_decode), cores, VENDOR, fd_slice)


def _vendor_grouped_tiles(shape: Shape, is_decode: bool) -> tuple[int, int]:
    group = shape.op.group
    tier = 512 if not is_decode else 8192 if group <= 4 else 4096 if group <= 9 else 2048
    width = min(shape.fitted_width(tier), shape.s2)
    height, padded = 512, round_up(width, 32)
    while padded * height > 512 * 512:
        height //= 2
    return height, width


def _vendor_latent_tiles(shape: Shape, cores: int) -> tuple[int, int]:
    """256 queries, unless a lower row gives each core whole rows and so avoids the merge."""
    op, width = shape.op, min(shape.fitted_width(512), shape.s2)
    parts, queries = cores // gcd(op.batch * op.kv_heads, cores), shape.s1 * op.group
    has_equal_keys = op.layout == "TND" or isinstance(op.kv_lens, int)
    if parts > 1 and has_equal_keys and queries % parts == 0 and 128 <= queries // parts <= 256:
        return queries // parts, width
    return 256, width


def _stock_950_tiles(shape: Shape) -> tuple[int, int]:
    """The two blocks that are compiled into the 950's GQA kernel. Its split is not published."""
    op, (back, ahead) = shape.op, shape.op.tokens
    is_narrow = op.sparse_mode == SparseMode.BAND and back + min(ahead, 0) <= 128
    is_short = shape.s1 <= 64 and shape.longest_keys > 128 and not is_narrow
    is_wide = op.head_dim == 256 or (op.head_dim <= 128 and is_short)
    return (64, shape.fitted_width(256)) if is_wide else (128, shape.fitted_width(128))


def _stand_in_tiles(shape: Shape, cores: int) -> tuple[int, int]:
    """The largest usual blocks that waste little on the mask, halved until every core has one."""
    op, keys = shape.op, shape.longest_keys
    height = min(shape.kernel.max_height, max(16, 1 << (shape.s1 * op.group - 1).bit_length()))
    width = 2048 if height <= 32 else 512
    has_edge = op.sparse_mode > SparseMode.ALL_MASK and shape.s1 > 256
    short = 512 if shape.chip.npu_arch == ARCH_A2 else 1024  # the 950's hand-offs are cheaper
    if has_edge and min(keys, sum(op.tokens)) <= short:  # large blocks would be half hidden
        height = width = 256
    elif not has_edge and 512 < keys < 1024:  # one block in place of a full one and a stub
        height, width = min(height, 256), 1024

    def blocks() -> int:
        rows: int = max(op.batch, shape.merged_queries // height)
        return rows * op.kv_heads * ceil_div(keys, width)

    while blocks() < 2 * cores and width > 512:
        width //= 2
    while blocks() < cores and height > 128:
        height //= 2
    while 2 * blocks() <= cores and width > 128:
        width //= 2
    return height, shape.fitted_width(width, height)
