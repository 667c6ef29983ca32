"""Attention ops from profiler rows, which record shapes but no attributes and no lengths."""

import re
from math import prod

from tilefwk.base.errors import InputError
from tilefwk.kinds.attention.profile_inputs import (
    COMPRESSED_MASK,
    Inputs,
    Shape,
    from_atb,
    sort_inputs,
)
from tilefwk.kinds.attention.profile_sizes import (
    Fields,
    dense_fields,
    inference_fields,
    quotient,
    recorded_number,
    rotary_dim,
    spread,
)
from tilefwk.kinds.attention.record import MAX_HEAD_DIM, ROPE_DIM, AttentionOp
from tilefwk.kinds.batches import SparseMode
from tilefwk.kinds.profiled import ProfiledKernel, left_out

_FORWARD, _BACKWARD = "flashattentionscore", "flashattentionscoregrad"
_INFERENCE = ("fusedinferattentionscore", "increflashattention", "promptflashattention")
_STATISTICS_WIDTH = 8  # the softmax maximum and sum are stored as 8 floats a row
_MOST_USUAL_HEADS = 128
_MOST_DRAFT_TOKENS = 4  # of a request in one step of speculative decoding
_COUNTER_SLACK = 0.95


def from_profile(kernel: ProfiledKernel) -> AttentionOp | None:
    op_type = re.sub(r"^aclnn|v\d+$", "", kernel.op_type.lower())
    if atb := from_atb(kernel):
        kernel = atb
    elif op_type not in (_FORWARD, _BACKWARD, *_INFERENCE):
        return None
    inputs = sort_inputs(kernel, op_type == _BACKWARD)
    assumed: list[str] = []
    if op_type in (_FORWARD, _BACKWARD):
        fields = _training_fields(kernel, inputs, op_type == _BACKWARD, assumed)
    else:
        fields, assumed = _likeliest_reading(kernel, inputs)
    dropout = [each for each in inputs.others if each.dtype == "uint8" and len(each.shape) == 1]
    assumed += ["dropout is free"] * bool(dropout)
    assumed += left_out(each for each in inputs.others if each not in dropout)
    fields["dtype"] = inputs.dtype
    mask = _mask_fields(kernel, inputs.mask, AttentionOp.parse(fields), assumed)
    return AttentionOp.parse({**fields, **mask, "assumed": tuple(assumed)})


def _training_fields(
    kernel: ProfiledKernel, inputs: Inputs, backward: bool, assumed: list[str]
) -> Fields:
    """The softmax statistics, of shape (B, heads, S, 8), give the heads and the layout."""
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
        layout, q_heads = _training_layout(inputs.query, statistics, inputs.mask, assumed)
    fields = dense_fields(inputs, layout, q_heads)
    rows = fields["batch"] * fields["q_lens"] * fields["q_heads"]
    if rows * _STATISTICS_WIDTH != prod(statistics):
        raise InputError("the softmax statistics contradict the shape of Q")
    if layout == "TND":
        requests = next(iter(inputs.lengths), 1)
        fields["batch"] = requests
        fields["q_lens"] = spread(fields["q_lens"], requests, "queries", assumed)
        fields["kv_lens"] = spread(fields["kv_lens"], requests, "keys", assumed)
    fields["head_dim"] += rotary_dim(inputs, fields["head_dim"])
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
    return layout, quotient(prod(statistics), rows, "head count")


def _likeliest_reading(kernel: ProfiledKernel, inputs: Inputs) -> tuple[Fields, list[str]]:
    """Among the layouts that the shapes allow, the one with the least evidence against it."""
    stated = kernel.attributes.get("input_layout", "").strip().upper().split("_")[0]
    layouts = _usual_layouts(inputs)
    if stated and stated not in layouts:
        raise InputError(f"layout {stated[:20]} is unknown, or contradicts the shape of Q")
    readings, errors = [], []
    for layout in [stated] if stated else layouts:
        assumed = [] if stated else [f"layout {layout}"]
        try:
            fields = inference_fields(kernel, inputs, layout, assumed)
            op = AttentionOp.parse(fields | {"dtype": inputs.dtype})
        except InputError as error:
            errors.append(error)
            continue
        readings.append((_evidence_against(op, kernel, inputs), fields, assumed))
    if not readings:
        raise errors[0]
    return min(readings, key=lambda reading: reading[0])[1:]


def _usual_layouts(inputs: Inputs) -> tuple[str, ...]:
    """Return the layouts of Q's rank, the likeliest first."""
    query, is_paged = inputs.query, bool(inputs.table)
    if len(query) == 3:
        has_head_axis = query[1] > 1 and query[2] <= MAX_HEAD_DIM + ROPE_DIM
        pool_has_heads = is_paged and len(inputs.key) > 3
        if has_head_axis and (len(inputs.lengths) == 2 or pool_has_heads):
            return "TND", "BSH", "NTD"
        return "BSH", "TND", "NTD"
    if len(query) != 4:
        raise InputError(f"Q has {len(query)} axes, which no layout has")
    # A very short axis is a decode step; else heads are the shorter axis.
    first, second = (query if is_paged else inputs.key)[1:3]
    is_decode = is_paged and min(first, second) <= _MOST_DRAFT_TOKENS
    heads_first = first >= second if is_decode else first <= second
    return ("BNSD", "BSND") if heads_first else ("BSND", "BNSD")


def _evidence_against(op: AttentionOp, kernel: ProfiledKernel, inputs: Inputs) -> tuple[bool, ...]:
    """The weightiest first."""
    queries, keys = max(op.query_lengths), max(op.key_lengths)
    output, statistics = (*(each.shape for each in kernel.outputs), (), ())[:2]
    is_full_mask = bool(inputs.mask) and inputs.mask[-2:] != COMPRESSED_MASK
    least_macs = _unmasked_macs(op) / (2 if inputs.mask else 1)
    return (
        any(count not in (1, op.batch) for count in inputs.lengths[:1]),
        len(statistics) >= 3 and statistics[1] != op.q_heads,
        # An output in another layout than Q's has its heads first.
        output[:-1] != inputs.query[:-1] and op.q_heads not in output[:2],
        is_full_mask and (inputs.mask[-1] < keys or 1 < inputs.mask[-2] < queries),
        not inputs.table and (kernel.most_macs or least_macs) < _COUNTER_SLACK * least_macs,
        is_full_mask and inputs.mask[-2] not in (1, queries),
        op.q_heads > _MOST_USUAL_HEADS,
        sum(op.query_lengths) < op.batch,
    )


def _mask_fields(
    kernel: ProfiledKernel, mask: Shape, unmasked: AttentionOp, assumed: list[str]
) -> Fields:
    if not mask:
        return {}
    stated = recorded_number(kernel, "sparse_mode")
    if stated and stated != SparseMode.BAND:
        return {"sparse_mode": stated}
    if not _skips_blocks(kernel, mask, unmasked):
        assumed.append("the mask skips no block")
        return {"sparse_mode": SparseMode.ALL_MASK}
    lengths = zip(unmasked.query_lengths, unmasked.key_lengths, strict=True)
    if unmasked.page_size and any(q > k + unmasked.prefix for q, k in lengths):
        raise InputError("a request has more queries than keys", "check --kv-lens")
    assumed.append("the mask is causal")
    return {"sparse_mode": SparseMode.RIGHT_DOWN_CAUSAL}


def _skips_blocks(kernel: ProfiledKernel, mask: Shape, op: AttentionOp) -> bool:
    """Whether the cube was busy for less than unmasked attention needs; else, what is usual."""
    is_compressed = mask[-2:] == COMPRESSED_MASK
    could_be_full = not op.is_packed and not op.page_size and (op.q_lens, op.kv_lens) == mask[-2:]
    if is_compressed and not could_be_full:
        return True
    if kernel.most_macs and kernel.most_macs < _COUNTER_SLACK * _unmasked_macs(op):
        return True
    return not (kernel.mac_us and kernel.most_macs) and (is_compressed or op.training)


def _unmasked_macs(op: AttentionOp) -> int:
    pairs = sum(q * k for q, k in zip(op.query_lengths, op.key_lengths, strict=True))
    return op.q_heads * pairs * op.macs_per_pair
