"""Attention ops from profiler rows, which record shapes but no attributes and no lengths."""

import re
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_BATCH, MAX_HEADS
from tilefwk.kinds.attention.record import AttentionOp
from tilefwk.kinds.batches import SparseMode
from tilefwk.kinds.profiled import ProfiledKernel

Shape = tuple[int, ...]
Fields = dict[str, Any]

_FORWARD, _BACKWARD = "FlashAttentionScore", "FlashAttentionScoreGrad"
_INFERENCE = ("FusedInferAttentionScore", "IncreFlashAttention", "PromptFlashAttention")
_STATISTICS_WIDTH = 8  # the softmax maximum and sum are stored as 8 floats a row
_COMPRESSED_MASK = (2048, 2048)
_MACS_PER_CYCLE = 4096
_USUAL_HEAD_DIM = 128
# Input positions
_QUERY_LENGTHS, _KEY_PREFIX, _QUERY_ROPE = 5, 21, 24


def from_profile(kernel: ProfiledKernel) -> AttentionOp | None:
    op_type = re.sub(r"V\d+$", "", kernel.op_type)
    if op_type not in (_FORWARD, _BACKWARD, *_INFERENCE):
        return None
    tensors = kernel.inputs[:3]
    if len(tensors) < 3 or any(len(each.shape) < 3 or 0 in each.shape for each in tensors):
        raise InputError("the row lacks the shapes of Q, K and V")
    if len({each.dtype for each in tensors}) > 1:
        raise InputError("attention over a quantised KV cache is not modelled")
    assumed: list[str] = []
    if op_type in _INFERENCE:
        fields = _inference_fields(kernel, assumed)
    else:
        fields = _training_fields(kernel, op_type == _BACKWARD, assumed)
    fields["dtype"] = tensors[0].dtype
    mask = _mask_fields(kernel, AttentionOp.parse(fields), assumed)
    return AttentionOp.parse({**fields, **mask, "assumed": tuple(assumed)})


def _shape(kernel: ProfiledKernel, position: int) -> Shape:
    return kernel.inputs[position].shape if position < len(kernel.inputs) else ()


def _optional_shape(kernel: ProfiledKernel, *dtypes: str) -> Shape:
    """The first optional matrix of such a type; positions differ among the ops and versions."""
    found = (each for each in kernel.inputs[3:] if each.dtype in dtypes and len(each.shape) >= 2)
    return next((each.shape for each in found), ())


def _mask_shape(kernel: ProfiledKernel) -> Shape:
    is_forward = kernel.op_type.startswith(_FORWARD) and not kernel.op_type.startswith(_BACKWARD)
    return _shape(kernel, 6) if is_forward else _optional_shape(kernel, "bool", "int8", "uint8")


def _quotient(total: int, parts: int, what: str) -> int:
    if not parts or total % parts or not total:
        raise InputError(f"the shapes contradict each other: no whole {what} fits them")
    return total // parts


def _dense_fields(kernel: ProfiledKernel, layout: str, q_heads: int) -> Fields:
    """Sizes from contiguous Q, K and V. `q_heads` is needed where heads have no axis."""
    shapes = [each.shape for each in kernel.inputs[:3]]
    if any(len(shape) != len(layout) for shape in shapes):
        raise InputError(f"the shapes of Q, K and V contradict layout {layout}")
    query, key, value = (dict(zip(layout, shape, strict=True)) for shape in shapes)
    if shapes[1][:-1] != shapes[2][:-1] or query.get("B") != key.get("B"):
        raise InputError("the shapes of Q, K and V contradict each other")
    head_dim = query.get("D") or _quotient(query["H"], q_heads, "head size")
    kv_heads = key.get("N") or _quotient(key["H"], head_dim, "count of KV heads")
    if key.get("D", head_dim) != head_dim or query.get("N", q_heads) != (q_heads or query["N"]):
        raise InputError("the shapes contradict each other on the heads")
    return {
        "layout": layout,
        "q_heads": q_heads or query["N"],
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "head_dim_v": value.get("D") or _quotient(value["H"], kv_heads, "head size"),
        "batch": query.get("B", 1),
        "q_lens": query.get("S") or query["T"],
        "kv_lens": key.get("S") or key["T"],
    }


def _spread(tokens: int, requests: int, what: str, assumed: list[str]) -> list[int]:
    if not 1 <= requests <= MAX_BATCH:
        raise InputError(f"the row holds {requests} requests; the limit is 1 to {MAX_BATCH}")
    if 1 < requests != tokens:
        assumed.append(f"{tokens} {what} spread evenly over {requests} requests")
    return [(tokens + request) // requests for request in range(requests)]


def _training_fields(kernel: ProfiledKernel, backward: bool, assumed: list[str]) -> Fields:
    """The softmax statistics, of shape (B, heads, S, 8), give the heads and the layout."""
    query = kernel.inputs[0].shape
    slots = kernel.inputs[4:] if backward else kernel.outputs
    found = [each.shape for each in slots if each.dtype == "fp32" and each.shape]
    if not found:
        raise InputError("the row lacks the softmax statistics that give the head count")
    statistics = found[0]
    if found[:2] != [statistics] * 2:
        raise InputError("the shapes of the softmax maximum and sum contradict each other")
    if len(statistics) == 3:
        layout, q_heads = "TND", statistics[1]
    else:
        layout, q_heads = _training_layout(query, statistics, _mask_shape(kernel), assumed)
    fields = _dense_fields(kernel, layout, q_heads)
    rows = fields["batch"] * fields["q_lens"] * fields["q_heads"]
    if rows * _STATISTICS_WIDTH != prod(statistics):
        raise InputError("the softmax statistics contradict the shape of Q")
    if layout == "TND":
        lengths = (each.shape for each in kernel.inputs[4:] if each.dtype == "int64" and each.shape)
        requests = prod(next(lengths, ()))
        fields["batch"] = requests
        fields["q_lens"] = _spread(fields["q_lens"], requests, "queries", assumed)
        fields["kv_lens"] = _spread(fields["kv_lens"], requests, "keys", assumed)
    if any(each.dtype == "uint8" and len(each.shape) == 1 for each in kernel.inputs[3:]):
        assumed.append("dropout is free")
    return {**fields, "training": True, "backward": backward}


def _training_layout(
    query: Shape, statistics: Shape, mask: Shape, assumed: list[str]
) -> tuple[str, int]:
    layouts = ("SBH", "BSH") if len(query) == 3 else ("BNSD", "BSND")
    readings = [(layout, dict(zip(layout, query, strict=False))) for layout in layouts]
    if len(statistics) == 4:
        batch, heads, tokens, _ = statistics
        for layout, axes in readings:
            if (axes["B"], axes["S"], axes.get("N", heads)) == (batch, tokens, heads):
                return layout, heads
        raise InputError("the softmax statistics contradict the shape of Q")
    # Old profilers flatten the statistics; a full mask still shows the sequence length.
    masked = [(layout, axes) for layout, axes in readings if mask[-2:-1] == (axes["S"],)]
    layout, axes = max(masked or readings, key=lambda reading: reading[1]["S"])
    if not masked:
        assumed.append(f"layout {layout}")
    rows = axes["B"] * axes["S"] * _STATISTICS_WIDTH
    return layout, _quotient(prod(statistics), rows, "head count")


def _inference_fields(kernel: ProfiledKernel, assumed: list[str]) -> Fields:
    table = _optional_shape(kernel, "int32")
    layout = _inference_layout(kernel, bool(table), assumed)
    query = dict(zip(layout, kernel.inputs[0].shape, strict=True))
    q_heads = query.get("N") or _number(kernel, "num_heads")
    if not q_heads:
        q_heads = _quotient(query["H"], _USUAL_HEAD_DIM, "count of 128-wide heads")
        assumed.append(f"head size {_USUAL_HEAD_DIM}")
    if table:
        fields = _paged_fields(kernel, layout, q_heads, table, assumed)
    else:
        fields = _dense_fields(kernel, layout, q_heads)
    if "T" in layout:
        requests = fields["batch"] = table[0] if table else prod(_shape(kernel, _QUERY_LENGTHS))
        for name, column, what in (
            ("q_lens", "actual_seq_lengths_values", "queries"),
            ("kv_lens", "actual_seq_lengths_kv_values", "keys"),
        )[: 1 if table else 2]:
            ends = _numbers(kernel, column)
            if ends and ends[-1] > fields[name]:
                raise InputError(f"{column} runs past the {fields[name]} {what} of the shapes")
            lengths = [end - start for start, end in pairwise([0, *ends])]
            fields[name] = lengths or _spread(fields[name], requests, what, assumed)
    elif not table and (recorded := _numbers(kernel, "actual_seq_lengths_kv_values")):
        fields["kv_lens"] = recorded
    elif not table and (_shape(kernel, _QUERY_LENGTHS) or _shape(kernel, _QUERY_LENGTHS + 1)):
        assumed.append("every request fills its padded length")
    if prefix := _shape(kernel, _KEY_PREFIX):
        per_token = fields["kv_heads"] * fields["head_dim"]
        fields["prefix"] = _quotient(prod(prefix), per_token, "prefix length")
    if rope := _shape(kernel, _QUERY_ROPE):
        rows = prod(kernel.inputs[0].shape) // fields["head_dim"]
        fields["head_dim"] += _quotient(prod(rope), rows, "rotary size")
    return fields


def _inference_layout(kernel: ProfiledKernel, is_paged: bool, assumed: list[str]) -> str:
    query, key = kernel.inputs[0].shape, kernel.inputs[1].shape
    if stated := kernel.attributes.get("input_layout", "").strip().upper().split("_")[0]:
        if stated not in ("BSH", "TND", "NTD", "BNSD", "BSND") or len(stated) != len(query):
            raise InputError(f"layout {stated[:20]} is unknown, or contradicts the shape of Q")
        return stated
    if len(query) == 3:
        has_head_axis = query[1] <= MAX_HEADS and query[2] <= 4 * _USUAL_HEAD_DIM
        has_lengths = kernel.op_type.startswith("Fused") and _shape(kernel, _QUERY_LENGTHS)
        layout = "TND" if has_lengths and has_head_axis and query[1] > 1 else "BSH"
    elif len(query) == 4:  # an axis of one is a decode step; else heads are the shorter axis
        axes = (query if is_paged else key)[1:3]
        heads_first = axes[1] == 1 if is_paged and 1 in axes else axes[0] <= axes[-1]
        layout = "BNSD" if heads_first else "BSND"
    else:
        raise InputError(f"Q has {len(query)} axes, which no layout has")
    assumed.append(f"layout {layout}")
    return layout


def _paged_fields(
    kernel: ProfiledKernel, layout: str, q_heads: int, table: Shape, assumed: list[str]
) -> Fields:
    """Pools are (pages, page, heads x dim), (pages, heads, page, dim) or the NZ form of that."""
    query_shape, key, value = (each.shape for each in kernel.inputs[:3])
    query = dict(zip(layout, query_shape, strict=True))
    head_dim = query.get("D") or _quotient(query["H"], q_heads, "head size")
    page_size = key[-2]
    kv_heads = _quotient(prod(key[1:]), page_size * head_dim, "count of KV heads")
    requests = table[0]
    if query.get("B", requests) != requests:
        raise InputError("the block table contradicts the batch size of Q")
    kv_lens = _paged_lengths(kernel, requests, assumed)
    if max(kv_lens) > table[1] * page_size:
        problem = f"a KV length of {max(kv_lens)} exceeds the block table's {table[1] * page_size}"
        raise InputError(problem, "check --kv-lens")
    return {
        "layout": layout,
        "q_heads": q_heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "head_dim_v": _quotient(prod(value[1:]), page_size * kv_heads, "head size"),
        "batch": requests,
        "q_lens": query.get("S") or query["T"],
        "kv_lens": kv_lens,
        "page_size": page_size,
    }


def _paged_lengths(kernel: ProfiledKernel, requests: int, assumed: list[str]) -> Sequence[int]:
    """What the row records comes first; `--kv-lens` serves the rows that record nothing."""
    if recorded := _numbers(kernel, "actual_seq_lengths_kv_values"):
        return recorded
    if (average := _number(kernel, "avg_seq_len")) > 0:
        assumed.append(f"every request has the average KV length, {average}")
        return [average]
    given = _numbers(kernel, "kv_lens")
    if len(given) not in (1, requests):
        count = f", and --kv-lens gives {len(given)}" if given else ""
        problem = f"the profile does not record the KV lengths of these {requests} requests{count}"
        raise InputError(problem, "give --kv-lens one number, or one for each request")
    assumed.append("KV lengths from --kv-lens")
    return given


def _numbers(kernel: ProfiledKernel, column: str) -> list[int]:
    text = kernel.attributes.get(column, "").strip("[]\"' ")
    if text.upper() in ("", "N/A", "NULL"):
        return []
    try:
        return [round(float(part)) for part in re.split("[,;]", text)]
    except (ValueError, OverflowError):
        name = "--kv-lens" if column == "kv_lens" else column
        raise InputError(f"{name} is {text[:40]!r}", "give numbers, separated by commas") from None


def _number(kernel: ProfiledKernel, column: str) -> int:
    return next(iter(_numbers(kernel, column)), 0)


def _mask_fields(kernel: ProfiledKernel, unmasked: AttentionOp, assumed: list[str]) -> Fields:
    mask = _mask_shape(kernel)
    if not mask:
        return {}
    stated = _number(kernel, "sparse_mode")
    if stated and stated != SparseMode.BAND:
        return {"sparse_mode": stated}
    if mask[-2:] != _COMPRESSED_MASK and not _skips_blocks(kernel, unmasked):
        assumed.append("the mask skips no block")
        return {"sparse_mode": SparseMode.ALL_MASK}
    lengths = zip(unmasked.query_lengths, unmasked.key_lengths, strict=True)
    if unmasked.page_size and any(q > k + unmasked.prefix for q, k in lengths):
        raise InputError("a request has more queries than keys", "check --kv-lens")
    assumed.append("the mask is causal")
    return {"sparse_mode": SparseMode.RIGHT_DOWN_CAUSAL}


def _skips_blocks(kernel: ProfiledKernel, op: AttentionOp) -> bool:
    """Whether the cube was busy for less than unmasked attention needs; else, what is usual."""
    if not (kernel.mac_us and kernel.clock_mhz and kernel.block_dim):
        return op.training
    pairs = sum(q * k for q, k in zip(op.query_lengths, op.key_lengths, strict=True))
    cycles = op.q_heads * pairs * op.macs_per_pair / _MACS_PER_CYCLE / kernel.block_dim
    return kernel.mac_us < 0.95 * cycles / kernel.clock_mhz
