"""The heads and lengths of an attention row under one layout. A contradiction is an InputError."""

import re
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_BATCH
from tilefwk.kinds.attention.profile_inputs import Inputs
from tilefwk.kinds.attention.record import LATENT_DIM, ROPE_DIM
from tilefwk.kinds.profiled import ProfiledKernel

Fields = dict[str, Any]
_USUAL_HEAD_DIM = 128
_PAGE_UNIT = 16  # tokens; every page holds a multiple of it


def quotient(total: int, parts: int, what: str) -> int:
    if not parts or total % parts or not total:
        raise InputError(f"the shapes contradict each other: no whole {what} fits them")
    return total // parts


def dense_fields(inputs: Inputs, layout: str, q_heads: int) -> Fields:
    """Sizes from contiguous Q, K and V. `q_heads` is needed where heads have no axis."""
    shapes = inputs.query, inputs.key, inputs.value
    if any(len(shape) != len(layout) for shape in shapes):
        raise InputError(f"the shapes of Q, K and V contradict layout {layout}")
    query, key, value = (dict(zip(layout, shape, strict=True)) for shape in shapes)
    if shapes[1][:-1] != shapes[2][:-1] or query.get("B") != key.get("B"):
        raise InputError("the shapes of Q, K and V contradict each other")
    head_dim = query.get("D") or quotient(query["H"], q_heads, "head size")
    kv_heads = key.get("N") or quotient(key["H"], head_dim, "count of KV heads")
    if key.get("D", head_dim) != head_dim or query.get("N", q_heads) != (q_heads or query["N"]):
        raise InputError("the shapes contradict each other on the heads")
    return {
        "layout": layout,
        "q_heads": q_heads or query["N"],
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "head_dim_v": value.get("D") or quotient(value["H"], kv_heads, "head size"),
        "batch": query.get("B", 1),
        "q_lens": query.get("S") or query["T"],
        "kv_lens": key.get("S") or key["T"],
    }


def spread(tokens: int, requests: int, what: str, assumed: list[str]) -> list[int]:
    if not 1 <= requests <= MAX_BATCH:
        raise InputError(f"the row holds {requests} requests; the limit is 1 to {MAX_BATCH}")
    if 1 < requests != tokens:
        assumed.append(f"{tokens} {what} spread evenly over {requests} requests")
    return [(tokens + request) // requests for request in range(requests)]


def rotary_dim(inputs: Inputs, head_dim: int) -> int:
    if not inputs.query_rope:
        return 0
    return quotient(prod(inputs.query_rope), prod(inputs.query) // head_dim, "rotary size")


def inference_fields(
    kernel: ProfiledKernel, inputs: Inputs, layout: str, assumed: list[str]
) -> Fields:
    query = dict(zip(layout, inputs.query, strict=True))
    q_heads = query.get("N") or recorded_number(kernel, "num_heads")
    if not q_heads:
        head_dim = _likely_head_dim(inputs)
        q_heads = quotient(query["H"], head_dim, f"count of {head_dim}-wide heads")
        assumed.append(f"head size {head_dim}")
    if inputs.table:
        fields = _paged_fields(kernel, inputs, layout, q_heads, assumed)
    else:
        fields = dense_fields(inputs, layout, q_heads)
    if "T" in layout:
        fields |= _packed_lengths(kernel, inputs, fields, assumed)
    elif not inputs.table and (recorded := _numbers(kernel, "actual_seq_lengths_kv_values")):
        fields["kv_lens"] = recorded
    elif not inputs.table and inputs.lengths:
        assumed.append("every request fills its padded length")
    if inputs.key_prefix:
        per_token = fields["kv_heads"] * fields["head_dim"]
        fields["prefix"] = quotient(prod(inputs.key_prefix), per_token, "prefix length")
    fields["head_dim"] += rotary_dim(inputs, fields["head_dim"])
    return fields


def _likely_head_dim(inputs: Inputs) -> int:
    """Guess the head size where Q has no axis of heads."""
    if inputs.query_rope and inputs.query_rope[-1] * LATENT_DIM == inputs.query[-1] * ROPE_DIM:
        return LATENT_DIM
    if inputs.table and len(inputs.key) > 3:  # the pool has one
        return inputs.key[-1] * (inputs.key[2] if len(inputs.key) == 5 else 1)
    return _USUAL_HEAD_DIM


def _packed_lengths(
    kernel: ProfiledKernel, inputs: Inputs, totals: Fields, assumed: list[str]
) -> Fields:
    counts = inputs.table[:1] or inputs.lengths
    if not counts:
        assumed.append("the tokens are those of one request")
    fields: Fields = {"batch": counts[0] if counts else 1}
    for name, column, what in (
        ("q_lens", "actual_seq_lengths_values", "queries"),
        ("kv_lens", "actual_seq_lengths_kv_values", "keys"),
    )[: 1 if inputs.table else 2]:
        ends = _numbers(kernel, column)
        if ends and ends[-1] > totals[name]:
            raise InputError(f"{column} runs past the {totals[name]} {what} of the shapes")
        lengths = [end - start for start, end in pairwise([0, *ends])]
        fields[name] = lengths or spread(totals[name], fields["batch"], what, assumed)
    return fields


def _paged_fields(
    kernel: ProfiledKernel, inputs: Inputs, layout: str, q_heads: int, assumed: list[str]
) -> Fields:
    """Pools are (pages, page, heads and dim), (pages, heads, page, dim) or that as FRACTAL_NZ."""
    key, value, table = inputs.key, inputs.value, inputs.table
    query = dict(zip(layout, inputs.query, strict=True))
    head_dim = query.get("D") or quotient(query["H"], q_heads, "head size")
    has_heads_inside = len(key) == 4 and key[2] % _PAGE_UNIT and not key[1] % _PAGE_UNIT
    page_size = key[1] if has_heads_inside else key[-2]
    kv_heads = quotient(prod(key[1:]), page_size * head_dim, "count of KV heads")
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
        "head_dim_v": quotient(prod(value[1:]), page_size * kv_heads, "head size"),
        "batch": requests,
        "q_lens": query.get("S") or query["T"],
        "kv_lens": kv_lens,
        "page_size": page_size,
    }


def _paged_lengths(kernel: ProfiledKernel, requests: int, assumed: list[str]) -> Sequence[int]:
    """What the row records comes first; `--kv-lens` serves the rows that record nothing."""
    if recorded := _numbers(kernel, "actual_seq_lengths_kv_values"):
        return recorded
    if (average := recorded_number(kernel, "avg_seq_len")) > 0:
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


def recorded_number(kernel: ProfiledKernel, column: str) -> int:
    return next(iter(_numbers(kernel, column)), 0)
