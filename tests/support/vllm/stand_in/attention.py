"""Paged attention in plain torch, one request at a time, so a position cannot change a result."""

import os
from typing import NamedTuple

import numpy as np
import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder

from stand_in import device, probes

# A decode step keeps the pretended device busy for REST_MS and PLANT modelled attention calls.
PLANT, REST_MS = (float(os.environ.get(f"STAND_IN_{name}", 0)) for name in ("PLANT", "REST_MS"))


class Step(NamedTuple):
    starts: list[int]
    kv_lens: list[int]
    pages: torch.Tensor
    slots: torch.Tensor


def modelled_us(q_lens, kv_lens) -> float:
    """tilefwk's time for the stock kernel, at the sizes that the tiny model stands for."""
    from tilefwk.kinds.attention.order.order_requests import dealer_for
    from tilefwk.kinds.attention.order.reordering import reorder

    keys = np.array(kv_lens, np.int64) * probes.KEYS_EACH
    return reorder(dealer_for("910B2", **probes.HEADS), tuple(q_lens), keys, 0).time_us


class Builder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, True)  # decodes come first, as in vllm-ascend

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        given = common_attn_metadata
        starts = given.query_start_loc[: given.num_reqs + 1].tolist()
        kv_lens = given.seq_lens[: given.num_reqs].tolist()
        if PLANT and starts[-1] == len(kv_lens):
            device.enqueue(REST_MS / 1e3 + PLANT * modelled_us([1] * len(kv_lens), kv_lens) / 1e6)
        return Step(starts, kv_lens, given.block_table_tensor, given.slot_mapping[: starts[-1]])


class AscendAttentionBackendImpl(AttentionImpl):
    """It bears the name by which the plugin knows the stock kernel of vllm-ascend."""

    def __init__(self, num_heads, head_size, scale, num_kv_heads, _slopes, window, *_, **__):
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sliding_window = scale, window

    def forward(self, layer, query, key, value, kv_cache, step, output=None, *_, **__):
        output.zero_()
        if step is None:
            return output
        size, real = kv_cache.shape[2], (step.slots >= 0).nonzero()[:, 0]
        slots = step.slots[real]
        kv_cache[slots // size, :, slots % size] = torch.cat((key[real], value[real]), -1)
        for row, (start, end, keys) in enumerate(
            zip(step.starts, step.starts[1:], step.kv_lens, strict=False)
        ):
            if keys and end > start:
                pages = kv_cache.index_select(0, step.pages[row, : -(-keys // size)])
                k, v = pages.transpose(0, 1).flatten(1, 2)[None, :, :keys].chunk(2, -1)
                mask = None
                if end - start > 1 or self.sliding_window:
                    behind = torch.arange(keys - (end - start), keys)[:, None] - torch.arange(keys)
                    mask = (behind >= 0) & (behind < (self.sliding_window or keys))
                q = query[None, start:end].transpose(1, 2)
                output[start:end] = torch.nn.functional.scaled_dot_product_attention(
                    q, k, v, mask, scale=self.scale, enable_gqa=True
                )[0].transpose(0, 1)
        return output


class Backend(AttentionBackend):
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: AscendAttentionBackendImpl)
    get_builder_cls = staticmethod(lambda: Builder)

    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size, cache_dtype_str=None):
        return num_blocks, num_kv_heads, block_size, 2 * head_size  # 0.35 has this shape unasked
