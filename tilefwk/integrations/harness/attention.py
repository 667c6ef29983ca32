"""A paged batch in TND, in some order, with its output checked against the given order's."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch_npu

from tilefwk.integrations.harness.tensors import require_close, signed_random
from tilefwk.integrations.harness.timing import Timer

_MASK_SIDE = 2048  # of the compressed mask that the causal and the band mode take


def time_us(
    timer: Timer,
    *,
    dtype: str,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    page_size: int,
    sparse_mode: int,
    window: list[int] | None,
    q_lens: list[int],
    kv_lens: list[int],
    order: list[int],
) -> float:
    """Times the batch in `order`. Each request has its own pages, which no order moves."""
    device = timer.device
    pages = torch.tensor([max(1, -(-length // page_size)) for length in kv_lens])
    own_pages = torch.arange(int(pages.max())).minimum(pages[:, None] - 1)
    table = ((pages.cumsum(0) - pages)[:, None] + own_pages).int()
    cache_shape = int(pages.sum()), page_size, kv_heads * head_dim
    key, value = (signed_random(cache_shape, dtype, device) for _ in range(2))
    query = signed_random((sum(q_lens), q_heads, head_dim), dtype)
    tokens_of = torch.arange(sum(q_lens)).split(q_lens)
    fixed: dict[str, Any] = {
        "input_layout": "TND",
        "block_size": page_size,
        "num_heads": q_heads,
        "num_key_value_heads": kv_heads,
        "scale": head_dim**-0.5,
        "sparse_mode": sparse_mode,
    }
    if sparse_mode:
        fixed["atten_mask"] = (
            torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8).triu(1).to(device)
        )
    if window:
        fixed["pre_tokens"], fixed["next_tokens"] = window

    def in_order(requests: list[int]) -> tuple[Callable[[], Any], torch.Tensor]:
        """Returns the launch, and the batch's token in each row of its output."""
        tokens = torch.cat([tokens_of[each] for each in requests])
        launch = partial(
            torch_npu.npu_fused_infer_attention_score,
            query[tokens].to(device),
            key,
            value,
            block_table=table[requests].to(device),
            actual_seq_lengths=list(accumulate(q_lens[each] for each in requests)),
            actual_seq_lengths_kv=[kv_lens[each] for each in requests],
            **fixed,
        )
        return launch, tokens

    (given, _), (launch, tokens) = in_order(sorted(order)), in_order(order)
    outputs = given()[0], launch()[0]  # held together, so that neither has the other's buffer
    expected, output = (each.cpu().float() for each in outputs)
    has_keys = (torch.tensor(kv_lens) > 0).repeat_interleave(torch.tensor(q_lens))
    restored = output[tokens.argsort()]
    require_close(restored[has_keys], expected[has_keys], dtype, "those of the given order")
    return timer.time_us(launch)
