"""A batch as `torch_npu.npu_fused_infer_attention_score` runs it."""

from tilefwk.base.errors import InputError
from tilefwk.kinds.attention.record import AttentionOp
from tilefwk.kinds.batches import SparseMode
from tilefwk.kinds.protocols import TorchCall

_PASSED = ("dtype", "q_heads", "kv_heads", "head_dim", "page_size", "sparse_mode")
_PAGE_UNIT, _LARGEST_PAGE, _LONGEST_TOKEN = 16, 512, 65_535  # torch_npu's limits for 16-bit pages


def torch_call(op: AttentionOp) -> TorchCall:
    if op.layout != "TND" or not op.page_size:
        raise InputError("the harness runs attention only in TND and with pages")
    if op.is_masked and op.sparse_mode == SparseMode.DEFAULT_MASK:
        raise InputError("the harness cannot know the mask of sparse_mode 0 with a window")
    if op.sparse_mode in (SparseMode.ALL_MASK, SparseMode.TREE):
        raise InputError(f"the harness cannot know the mask of sparse_mode {op.sparse_mode}")
    if op.page_size % _PAGE_UNIT or op.page_size > _LARGEST_PAGE:
        limits = f"a multiple of {_PAGE_UNIT} tokens, up to {_LARGEST_PAGE}"
        raise InputError(f"torch_npu takes only pages of {limits}")
    if op.kv_heads * op.head_dim > _LONGEST_TOKEN:
        raise InputError(f"torch_npu takes pages only up to {_LONGEST_TOKEN:,} elements a token")
    lengths = {"q_lens": op.query_lengths, "kv_lens": op.key_lengths}
    window = op.tokens if op.sparse_mode == SparseMode.BAND else None
    arguments = {name: getattr(op, name) for name in _PASSED}
    return TorchCall("attention", arguments | lengths | {"window": window}, op)
