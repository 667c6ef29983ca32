"""The order of one batch's requests, for a program that has no store."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tilefwk.base.arithmetic import Integers
from tilefwk.base.dtypes import parse_dtype
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip, find_chip
from tilefwk.base.limits import MAX_BATCH, MAX_DEALT_RUNS, MAX_SEQUENCE_TOKENS
from tilefwk.kinds.attention.order.dealing import ROW_QUERIES, Dealer, has_stock_kernel
from tilefwk.kinds.attention.order.reordering import reorder
from tilefwk.kinds.attention.record import AttentionOp
from tilefwk.split import without_stalls
from tilefwk.split.problem import whole_number

_DEFAULTS = {"layout": "TND", "sparse_mode": "causal", "head_dim": 128, "page_size": 128}


def order_requests(
    kv_lens: Sequence[int] | Integers,
    *,
    q_heads: int,
    kv_heads: int,
    soc: str | Chip,
    q_lens: int | Sequence[int] | Integers = 1,
    max_swaps: int | None = None,
    **fields: Any,
) -> list[int]:
    """The requests' indices, in the order that suits the stock attention kernel for TND.

    The heads are those of one device. The call is taken to be causal, with heads of 128 and pages
    of 128; `fields` change that, by the names of an attention op. Only decodes of one query length
    change places, and with `max_swaps` by at most that many swaps. The given order stands unless
    the model prefers another, and always where the kernel does not deal its work by position.
    """
    try:
        dealer = dealer_for(soc, q_heads=q_heads, kv_heads=kv_heads, **fields)
    except TypeError:  # the cache could not hash one
        raise InputError("the heads, the chip and the other fields take one value each") from None
    if max_swaps is not None:
        max_swaps = whole_number("max_swaps", max_swaps, 0, 2**63)
    keys = _lengths("kv_lens", kv_lens)
    queries = _query_lengths(q_lens, len(keys))
    if dealer is None or not queries:
        return list(range(len(keys)))
    return without_stalls(reorder, dealer, queries, keys, max_swaps).order


@lru_cache(maxsize=64, typed=True)
def dealer_for(soc: str | Chip, dtype: str = "bf16", **fields: Any) -> Dealer | None:
    """None for a call that goes to another kernel."""
    if not isinstance(soc, str | Chip):
        raise InputError(f"{soc!r:.40} is no chip", "give a name such as 910B2", "soc")
    chip = find_chip(soc) if isinstance(soc, str) else soc
    plain = {name: int(v) if isinstance(v, np.integer) else v for name, v in fields.items()}
    op = AttentionOp.parse(_DEFAULTS | plain | {"q_lens": 1, "kv_lens": 1})
    is_stock = parse_dtype(dtype) in ("fp16", "bf16") and has_stock_kernel(op, chip)
    return Dealer.of(op, chip) if is_stock else None


def _query_lengths(given: Any, batch: int) -> tuple[int, ...]:
    if type(given) is int or np.isscalar(given):
        tokens = whole_number("q_lens", given, 0, MAX_SEQUENCE_TOKENS)
        lengths, total = (tokens,) * batch, tokens * batch
    else:
        lengths = tuple(_lengths("q_lens", given).tolist())
        total = sum(lengths)
    if len(lengths) != batch:
        fix = "give one for each of kv_lens, or a single number for all"
        raise InputError(f"{len(lengths)} lengths for {batch} requests", fix, "q_lens")
    if batch + total // ROW_QUERIES > MAX_DEALT_RUNS:
        fix = "give one length a request, not cumulative ones"
        raise InputError(f"{total:,} queries are too many for one call", fix, "q_lens")
    return lengths


def _lengths(name: str, given: Any) -> Integers:
    try:
        lengths = np.asarray(given)
    except (ValueError, TypeError, RuntimeError):
        lengths = np.asarray(None)
    if lengths.ndim != 1 or len(lengths) > MAX_BATCH:
        fix = f"give a list on the host, with one number for each of up to {MAX_BATCH:,} requests"
        raise InputError(f"this {type(given).__name__} is no list of lengths", fix, name)
    checked = lengths.astype(np.int64, copy=False) if lengths.dtype.kind in "iu" else None
    # As an unsigned number, a negative one is too large.
    if checked is None or checked.view(np.uint64).max(initial=0) > MAX_SEQUENCE_TOKENS:
        each = (
            whole_number(f"{name}[{at}]", n, 0, MAX_SEQUENCE_TOKENS) for at, n in enumerate(given)
        )
        return np.fromiter(each, np.int64)
    return checked
