"""From a server's batches, each with how often it ran, to the ops of its whole run."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.hardware import ARCH_A2
from tilefwk.kinds.attention.order.reach import ServedAttention
from tilefwk.kinds.attention.record import AttentionOp
from tilefwk.kinds.fixed.record import FixedOp
from tilefwk.kinds.matmul.record import MatmulOp
from tilefwk.kinds.pinning import DEFAULT_PIN
from tilefwk.kinds.protocols import RequestOrder
from tilefwk.kinds.record import Op, Skipped
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target
from tilefwk.workload.fields import identity_text
from tilefwk.workload.model.architecture import GroupedQuery
from tilefwk.workload.model.served import ServedModel
from tilefwk.workload.model.serving_shape import Batch, Deployment
from tilefwk.workload.server.record import PROMPT_STEP, Server
from tilefwk.workload.server.releases import cann_of

_DRAFTED_BY_HOST = ("ngram", "ngram_gpu", "suffix")
_MOST_DISPATCH_TOKENS = 512  # for each tensor-parallel rank
_CHANCE_REPEATS = 2  # of one size in a sample; more show that the traffic has such prompts


class WeighedBatch(NamedTuple):
    step: str  # the name of the kind of step
    batch: Batch
    weight: int  # the steps that it stands for
    order: tuple[int, ...] | None = None  # in which the plugin serves it; None leaves it to a tune
    rest_weight: int | None = None  # for all but attention, where fewer samples do; else `weight`


def deployment_of(server: Server, w8a8: bool = False) -> Deployment:
    """Return how a server spreads its model. `w8a8` is for weights whose dtypes no file gives."""
    ranks, switches = server.tensor_parallel, server.switches
    tokens = max(server.capture_sizes, default=server.max_num_seqs * (1 + server.draft_tokens))
    if switches.get("prefill_mc2"):
        tokens = server.max_num_batched_tokens
    return Deployment(
        ranks,
        ranks * server.data_parallel if server.expert_parallel else 1,
        w8a8,
        data_parallel=server.data_parallel,
        draft_tokens=server.draft_tokens,
        draft_layer=server.draft_method not in _DRAFTED_BY_HOST,
        fused_moe=bool(switches.get("fused_mc2")),
        dispatch_tokens=ranks * min(ceil_div(tokens, ranks), _MOST_DISPATCH_TOKENS),
    )


def attention_of(server: Server, model: ServedModel) -> ServedAttention:
    """Return what decides whether an order reaches a server, as far as these two records tell."""
    architecture, ranks = model.architecture, server.tensor_parallel
    shapes = [
        each.attention for each in architecture.layers if isinstance(each.attention, GroupedQuery)
    ]
    return ServedAttention(
        model.chip,
        server.release,
        q_heads=(shapes[0] if shapes else architecture).heads // ranks,
        kv_heads=max(architecture.kv_heads // ranks, 1),
        head_dim=shapes[0].head_dim if shapes else 0,
        dtype=architecture.dtype,
        windows=tuple({each.window - 1 if each.window else None: 0 for each in shapes}),
        is_latent=architecture.is_latent,
        is_hybrid=architecture.is_hybrid,
        has_other_kernel=any(
            each.sparse or each.chunk or each.value_dim != each.head_dim for each in shapes
        ),
        kv_cache_dtype="quantised" if model.cache_note else "auto",
        pipeline_parallel=server.pipeline_parallel,
        data_parallel=server.data_parallel if architecture.experts else 1,
        draft_tokens=server.draft_tokens,
        async_scheduling=server.async_scheduling,
        graph_mode=server.graph_mode,
        capture_sizes=server.capture_sizes,
    )


def weighed_ops(
    server: Server,
    model: ServedModel,
    served: ServedAttention,
    batches: Iterable[WeighedBatch],
    others: Iterable[WeighedBatch] = (),
) -> tuple[tuple[Op, ...], tuple[Skipped, ...]]:
    """Return the distinct ops of each kind of step, and what is skipped, with the run's counts.

    Of the `others`, only those kernels are added that the run lacks and that a bank can hold.
    """
    ops: dict[tuple[str, str], Op] = {}
    counts: Counter[tuple[str, str]] = Counter()
    skipped: dict[tuple[str, str], Counter[str]] = {}
    is_reached, batches = not served.why_unordered(), list(batches)
    sizes = Counter(each.batch.tokens for each in batches)
    for name, batch, weight, order, rest_weight in batches:
        # Such a step stands for others of many sizes, which no tiling of its own would reach.
        is_stand_in = name == PROMPT_STEP and not (
            batch.padded_tokens
            or batch.tokens == server.max_num_batched_tokens
            or sizes[batch.tokens] > _CHANCE_REPEATS
        )
        kinds = (AttentionOp.kind, FixedOp.kind) if rest_weight == 0 else ()
        step = model.step(name, batch, f"{name} t{batch.tokens}", kinds)
        for own in _with_products(step.ops, server):
            is_rest = rest_weight is not None and part_of(own) != "attention"
            if not (steps := rest_weight if is_rest else weight):
                continue
            op = _as_served(own, model, served if is_reached else None, len(batch.q_lens), order)
            if is_stand_in and op.has_tiling and not isinstance(op, AttentionOp):
                op = op.model_copy(update={"tiling": DEFAULT_PIN})
            if steps * op.count > counts[key := (name, identity_text(op))]:
                ops[key] = op  # equal ops take the name of the commonest
            counts[key] += steps * op.count
        for each in step.skipped:
            skipped.setdefault((each.op, each.reason), Counter())[name] += weight * each.count
    launched = {identity for _, identity in ops}
    for name, batch, weight, *_ in others:
        step = model.step(name, batch, f"{name} t{batch.tokens}", [MatmulOp.kind])
        for op in _with_products(step.ops, server):
            is_plain = isinstance(op, MatmulOp) and op.suits_v3
            if is_plain and (identity := identity_text(op)) not in launched:
                launched.add(identity)
                ops[name, identity], counts[name, identity] = op, weight
    return (
        tuple(op.model_copy(update={"count": counts[key]}) for key, op in ops.items()),
        (
            *(Skipped(op, n.total(), 0.0, why, (*n,)) for (op, why), n in skipped.items()),
            *model.left_out,
        ),
    )


def part_of(op: Op) -> str:
    """Return the part of a run, among `PARTS`, that an op belongs to."""
    own = op.op if isinstance(op, FixedOp) else ""
    if isinstance(op, MatmulOp) or own == "DispatchFFNCombine":
        return "matmuls"
    if isinstance(op, FixedOp) and (op.ranks or own.startswith("MoeDistribute")):
        return "collectives"
    is_attention = isinstance(op, AttentionOp) or (own and not own.startswith("Hc"))
    return "attention" if is_attention else "other"


def why_no_bank(ops: Iterable[Op], model: ServedModel) -> str:
    """Return why a bank reaches none of these ops, as a clause, or else an empty text."""
    products = [op for op in ops if isinstance(op, MatmulOp)]
    if model.chip.npu_arch != ARCH_A2:
        return f"the matmul of {model.chip.name} reads none"
    if any(template_for(op, Target(model.chip)).apply == "bank" for op in products):
        return ""
    if 2 * sum(op.count for op in products if op.suits_v3) < sum(op.count for op in products):
        return "its products are quantised or grouped, and a bank holds only plain ones"
    return "by their shapes, its products run as MatMulV2, which reads none"


def _with_products(ops: Iterable[Op], server: Server) -> Iterator[Op]:
    """Yield the ops, each product with this server's weight format and its CANN's operator."""
    converts, cann = server.switches.get("weight_nz_mode") == 2, cann_of(server.release)
    for op in ops:
        if not isinstance(op, MatmulOp):
            yield op
        elif converts and op.trans_b and op.suits_v3 and "fp32" not in op.dtype:
            yield op.model_copy(update={"weight_format": "FRACTAL_NZ"})
        else:
            yield op.under_cann(cann)


def _as_served(
    op: Op,
    model: ServedModel,
    served: ServedAttention | None,
    requests: int,
    order: tuple[int, ...] | None,
) -> Op:
    """Give an attention call its server's mask and padding, and pin the order that it really gets.

    A tune would find a better order for this one batch than the plugin has time to. Where no order
    reaches the server, `served` is None, and the given order is pinned.
    """
    if not isinstance(op, AttentionOp):
        return op
    if not isinstance(template_for(op, Target(model.chip)), RequestOrder):
        return op
    if served is None:
        return op.model_copy(update={"tiling": {"order": "given"}})
    q_lens, kv_lens = op.query_lengths[:requests], op.key_lengths[:requests]
    fields = op.model_dump()
    if max(q_lens) <= 1 + served.draft_tokens:
        size, dealer = served.padded_decodes(requests), served.dealer(has_prefill=False)
        if size is None or dealer is None:
            return op.model_copy(update={"tiling": {"order": "given"}})
        empty = min(size, op.batch) - requests
        fields |= {"q_lens": q_lens + q_lens[:1] * empty, "kv_lens": kv_lens + (0,) * empty}
        fields |= {"batch": requests + empty, "sparse_mode": op.sparse_mode or dealer.sparse_mode}
    if order is not None:
        fields["tiling"] = {"order": [*order, *range(requests, fields["batch"])]}
    return AttentionOp.parse(fields)
