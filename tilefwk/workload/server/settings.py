"""What a release of vllm-ascend makes of a serve command, and what it refuses at start-up."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError, located, suggest
from tilefwk.base.hardware import ARCH_950, Chip
from tilefwk.base.limits import MAX_BATCH, MAX_CAPTURE_SIZES, MAX_SEQUENCE_TOKENS
from tilefwk.kinds.attention.order.reach import ServedAttention
from tilefwk.workload.document import Section, parse_document
from tilefwk.workload.model.architecture import Architecture
from tilefwk.workload.model.config import Config, language_model, plain_config
from tilefwk.workload.model.layer_fields import read_architecture
from tilefwk.workload.model.served import ServedModel, read_config, served_model
from tilefwk.workload.server.command import SIZES_FLAG, ServeCommand
from tilefwk.workload.server.graphs import MODES, GraphRequest, Graphs, resolve_graphs
from tilefwk.workload.server.pool import KvPool, context_ranks, kv_pool
from tilefwk.workload.server.record import NO_GRAPHS, Server
from tilefwk.workload.server.releases import Release
from tilefwk.workload.server.steps import attention_of, deployment_of

ADDITIONAL = "additional-config"
COMPILATION = "compilation-config"
LARGEST_FLAG = "max-cudagraph-capture-size"
_SPECULATIVE = "speculative-config"
_DEFAULT_BUDGET = 2048  # the platform reports no memory, so every chip gets the small defaults
_DEFAULT_SEQUENCES = 256
_USUAL_RANKS = (1, 2, 4, 8, 16, 32)
_USUAL_CONTEXT = 32_768  # for a config that leaves its own to the default of its class
_SUFFIX_TREE_DEPTH = 24  # suffix decoding's default number of drafts
_MODES_BY_LEVEL = {"0": NO_GRAPHS, "1": "PIECEWISE"}
_SINK_KEYS = ("add_full_attention_sink_bias", "add_swa_attention_sink_bias")
_QUANTISED_FILE = "quant_model_description.json"


@dataclass(frozen=True)
class Resolved:
    command: ServeCommand
    release: Release
    server: Server
    asked: GraphRequest
    graphs: Graphs
    model: ServedModel
    pool: KvPool
    attention: ServedAttention

    @property
    def graphs_are_checked(self) -> bool:
        """Return False where other rules than ours choose the graphs."""
        keys = self.command.mapping(COMPILATION)
        unchecked = self.release.rules.unchecked_graph_keys
        is_set = any(key in keys or self.command.all_of(_dashed(key)) for key in unchecked)
        architecture, switches = self.model.architecture, self.server.switches
        can_split = architecture.experts or architecture.is_hybrid or architecture.why_unread
        splits_tokens = switches["flashcomm1"] and can_split
        is_rounded = splits_tokens and not self.release.rules.flashcomm_filters_sizes
        return not (is_set or is_rounded or switches["xlite"])


def resolve(command: ServeCommand, config_path: Path, chip: Chip, release: Release) -> Resolved:
    """Return a command's settings. Raises InputError, with the fix, if it would not start."""
    with located(file=str(config_path)):
        document = read_config(config_path)
    with located(file=str(command.path)):
        _override(document, command)
    with located(file=str(config_path)):
        config, architecture = _layers_of(document)
    with located(file=str(command.path)):
        server = _without_graphs(command, config, architecture, release)
        if not architecture.why_unread:
            _require_shared_evenly(command, server, architecture)
        asked = _graph_request(command, server, chip, release)
        with located(place=command.place(SIZES_FLAG) or command.place(COMPILATION)):
            graphs = resolve_graphs(asked, release.rules)
        server = replace(
            server,
            graph_mode=asked.mode,
            capture_sizes=graphs.sizes,
            largest_captured_batch=graphs.largest_batch,
        )
        _require_of_release(command, server, architecture, release)
        guesses_w8a8 = command.word("quantization") == "ascend" and not _states_dtypes(
            config, config_path, chip
        )
        deployment = deployment_of(server, guesses_w8a8)
        if architecture.why_unread:
            model = ServedModel(architecture, chip, deployment, {}, ())
        else:
            model = served_model(config_path, chip, deployment, document)
        pool = kv_pool(command, server, model)
    if command.word("max-model-len") in ("-1", "auto"):
        server = replace(server, max_model_len=max(min(server.max_model_len, pool.longest), 2))
    with located(file=str(command.path)):
        attention = _with_own_settings(attention_of(server, model), command, config)
    server = replace(server, kv_pool_tokens=pool.tokens, why_unordered=attention.why_unordered())
    return Resolved(command, release, server, asked, graphs, model, pool, attention)


def _layers_of(document: Section) -> tuple[Config, Architecture]:
    """Return a model's layers, or a stand-in: most of a server's settings do not depend on them."""
    try:
        return (config := language_model(document)), read_architecture(config)
    except InputError as error:
        if not (config := plain_config(document)).anywhere("model_type"):
            raise
        return config, Architecture.unread(str(error))


def _states_dtypes(config: Config, path: Path, chip: Chip) -> bool:
    """Say whether the files give quantised dtypes. An fp8 config is that of the original."""
    stated = config.anywhere("quantization_config", "quantize")
    is_fp8 = isinstance(stated, dict) and stated.get("quant_method") == "fp8"
    is_usable = bool(stated) and (not is_fp8 or chip.npu_arch == ARCH_950)
    return is_usable or path.with_name(_QUANTISED_FILE).is_file()


def _with_own_settings(
    served: ServedAttention, command: ServeCommand, config: Config
) -> ServedAttention:
    cache_dtype = command.word("kv-cache-dtype") or "auto"
    has_sinks = config.anywhere("model_type") == "gpt_oss" or config.anywhere(*_SINK_KEYS)
    return replace(
        served,
        has_sinks=bool(has_sinks),
        kv_cache_dtype=served.kv_cache_dtype if cache_dtype == "auto" else cache_dtype,
        context_parallel=context_ranks(command),
        asks_for_newer_runner=command.variable("VLLM_USE_V2_MODEL_RUNNER") == "1",
        is_batch_invariant=command.variable("VLLM_BATCH_INVARIANT") == "1",
        additional_config=command.mapping(ADDITIONAL),
    )


def _override(document: Section, command: ServeCommand) -> None:
    """Apply --hf-overrides, which most often lengthens the context."""

    def merge(old: Section, new: Section) -> None:
        for key, value in new.items():
            if key.endswith("_config") and all(
                isinstance(x, Section) for x in (value, old.get(key))
            ):
                merge(old[key], value)
            else:
                old[key], old.lines[key] = value, old.lines.get(key, old.line)

    if command.mapping("hf-overrides"):
        merge(document, parse_document(command.json_text("hf-overrides")))


def _without_graphs(
    command: ServeCommand, config: Config, architecture: Architecture, release: Release
) -> Server:
    context = _context(command, config)
    is_chunked = command.switch("enable-chunked-prefill") is not False
    sequences, budget = _budgets(command, context, is_chunked)
    method, drafts = _drafts(command, architecture)
    is_async = command.switch("async-scheduling")
    transfer = " ".join(
        each for flag in command.all_of("kv-transfer-config") for each in flag.values
    )
    role = re.search(r"\bkv_(producer|consumer)\b", transfer)
    return Server(
        release=release.name,
        tensor_parallel=command.integer("tensor-parallel-size") or 1,
        data_parallel=command.integer("data-parallel-size") or 1,
        expert_parallel=bool(command.switch("enable-expert-parallel")),
        max_num_seqs=sequences,
        max_num_batched_tokens=budget,
        draft_tokens=drafts,
        graph_mode=NO_GRAPHS,
        capture_sizes=(),
        largest_captured_batch=0,
        kv_pool_tokens=None,
        max_model_len=context,
        pipeline_parallel=command.integer("pipeline-parallel-size") or 1,
        draft_method=method,
        async_scheduling=method not in release.rules.synchronous_drafts
        if is_async is None
        else is_async,
        kv_role=role[1] if role else "",
        switches=_switches(command, release) | {"chunked_prefill": is_chunked},
    )


def _switches(command: ServeCommand, release: Release) -> dict[str, Any]:
    def setting(key: str, variable: str = "", default: int = 0) -> int:
        value = command.key(ADDITIONAL, *key.split("."))
        if value is None and variable and variable not in release.rules.unread_variables:
            value = command.variable(variable)
        text = str(default if value is None else value).strip().lower()
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else int(text == "true")

    expansion = command.environment.get("HCCL_OP_EXPANSION_MODE")  # it need not be known
    balance = "VLLM_ASCEND_BALANCE_SCHEDULING"
    return {
        "prefix_caching": command.switch("enable-prefix-caching") is not False,
        "aiv": bool(expansion and expansion.text == "AIV"),
        "weight_nz_mode": setting("weight_nz_mode", "VLLM_ASCEND_ENABLE_NZ", 1),
        "fused_mc2": setting("enable_fused_mc2", "VLLM_ASCEND_ENABLE_FUSED_MC2"),
        "prefill_mc2": bool(setting("enable_prefill_mc2")),
        "flashcomm1": bool(setting("enable_flashcomm1", "VLLM_ASCEND_ENABLE_FLASHCOMM1")),
        "shared_expert_dp": bool(setting("enable_shared_expert_dp")),
        "balance_scheduling": bool(
            setting(release.rules.balance_scheduling_key, balance)
            or setting("enable_balance_scheduling")
        ),
        "xlite": setting("xlite_graph_config.enabled")
        and 1 + setting("xlite_graph_config.full_mode"),
    }


def _context(command: ServeCommand, config: Config) -> int:
    """Return max-model-len. The model's own is stretched by the scaling of its rotary embedding."""
    keys = ("max_position_embeddings", "seq_length", "max_sequence_length", "n_positions")
    longest = config.figure(*keys, default=0)
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope, dict) and "gemma3" not in str(config.anywhere("model_type")):
        form, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
        if form not in ("su", "longrope", "llama3") and isinstance(factor, int | float):
            original = rope.get("original_max_position_embeddings")
            start = original if "yarn" in str(form) and type(original) is int else longest
            longest = int(min(start * factor, MAX_SEQUENCE_TOKENS))
    is_given = command.word("max-model-len") not in (None, "-1", "auto")
    context = is_given and command.integer("max-model-len")
    if context and context > MAX_SEQUENCE_TOKENS:
        fix = f"give at most {MAX_SEQUENCE_TOKENS:,}"
        raise command.invalid("max-model-len", str(context), fix)
    if context and longest and context > max(longest, config.figure("model_max_length", default=0)):
        allowed = command.variable("VLLM_ALLOW_LONG_MAX_MODEL_LEN") or ""
        if allowed.strip().lower() not in ("1", "true"):
            problem = f"--max-model-len is {context:,}, but the model has {longest:,} positions"
            fix = f"give --max-model-len {longest}, or export VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"
            raise InputError(problem, fix, command.place("max-model-len"))
    return context or longest or _USUAL_CONTEXT


def _budgets(command: ServeCommand, context: int, is_chunked: bool) -> tuple[int, int]:
    """Return the most requests, and the most tokens, of a step."""
    scale = 2 if command.word("performance-mode") == "throughput" else 1
    given, budget = command.integer("max-num-seqs"), command.integer("max-num-batched-tokens")
    sequences = given or _DEFAULT_SEQUENCES * scale
    if budget is None:
        budget = min(
            max(_DEFAULT_BUDGET * scale, 0 if is_chunked else context), sequences * context
        )
    for name, value, most in (
        ("max-num-seqs", sequences, MAX_BATCH),
        ("max-num-batched-tokens", budget, MAX_SEQUENCE_TOKENS),
    ):
        if value > most:
            raise command.invalid(name, str(value), f"give at most {most:,}")
    place = command.place("max-num-batched-tokens") or command.place("max-num-seqs")
    if given and budget < given:
        problem = f"--max-num-batched-tokens is {budget}, below the {given} of --max-num-seqs"
        raise InputError(problem, f"give --max-num-batched-tokens {given} or more", place)
    if not is_chunked and budget < context:
        problem = (
            f"without chunked prefill, --max-num-batched-tokens ({budget:,}) must hold a whole "
            f"--max-model-len ({context:,})"
        )
        fix = f"give --max-num-batched-tokens {context}, or remove --no-enable-chunked-prefill"
        raise InputError(problem, fix, place)
    return min(sequences, budget), budget


def _flag_or_key(command: ServeCommand, flag: str, value: Any, name: str, key: str) -> Any:
    if (keyed := command.key(name, key)) is not None and value is not None:
        problem = f"--{flag} and the key {key} of --{name} are both given"
        raise InputError(problem, "keep one of them", command.place(flag))
    return keyed if value is None else value


def _drafts(command: ServeCommand, architecture: Architecture) -> tuple[str, int]:
    """Return the method and the number of draft tokens."""
    method, count = (
        _flag_or_key(command, flag, command.word(flag), _SPECULATIVE, key)
        for flag, key in (("spec-method", "method"), ("spec-tokens", "num_speculative_tokens"))
    )
    drafter = command.mapping(_SPECULATIVE).get("model") or command.all_of("spec-model")
    if not (method or count or drafter):
        return "", 0
    named = re.search("ngram|eagle3|eagle", str(drafter).lower())
    method = str(method or (named[0] if named else "draft_model"))
    if not re.fullmatch(r"[a-z0-9_]+", method):
        raise command.invalid(_SPECULATIVE, method, "name the method in lower case, such as ngram")
    layers = 1 if architecture.why_unread else architecture.draft_layers
    usual = _SUFFIX_TREE_DEPTH if method == "suffix" else layers * ("mtp" in method)
    if not (drafts := command.whole_number(count, _SPECULATIVE) or usual):
        fix = 'add "num_speculative_tokens" to --speculative-config'
        raise InputError("the number of draft tokens is missing", fix, command.place(_SPECULATIVE))
    return method, drafts


def _require_shared_evenly(command: ServeCommand, server: Server, model: Architecture) -> None:
    ranks, place = server.tensor_parallel, command.place("tensor-parallel-size")

    def fits(size: int) -> bool:
        return (
            model.heads % size == 0 and max(size, model.kv_heads) % min(size, model.kv_heads) == 0
        )

    if not fits(ranks):
        problem = f"a tensor-parallel size of {ranks} does not divide the {model.heads} query heads"
        if model.heads % ranks == 0:
            problem = f"{ranks} tensor-parallel ranks cannot share {model.kv_heads} KV heads evenly"
        sizes = sorted(filter(fits, _USUAL_RANKS), key=lambda size: abs(size - ranks))
        fix = f"give --tensor-parallel-size {' or '.join(map(str, sorted(sizes[:2])))}"
        raise InputError(problem, fix, place)
    if server.expert_parallel and model.experts is None:
        problem = "--enable-expert-parallel is set, but the model has no experts"
        raise InputError(problem, "remove the flag", command.place("enable-expert-parallel"))
    shards = command.integer(flag := "decode-context-parallel-size") or 1
    if shards > 1 and not model.is_latent and ranks <= model.kv_heads:
        problem = f"--{flag} needs more tensor-parallel ranks than the {model.kv_heads} KV heads"
        raise InputError(problem, "remove the flag", command.place(flag))


def _graph_request(
    command: ServeCommand, server: Server, chip: Chip, release: Release
) -> GraphRequest:
    listed = _flag_or_key(
        command, SIZES_FLAG, command.texts(SIZES_FLAG), COMPILATION, "cudagraph_capture_sizes"
    )
    largest = _flag_or_key(
        command, LARGEST_FLAG, command.word(LARGEST_FLAG), COMPILATION, "max_cudagraph_capture_size"
    )
    name = SIZES_FLAG if command.all_of(SIZES_FLAG) else COMPILATION
    if listed is not None and not (isinstance(listed, list | tuple) and listed):
        raise command.invalid(name, str(listed), "give the capture sizes as a list, such as [1, 8]")
    most = command.whole_number(largest, LARGEST_FLAG)
    if (
        max(len(listed or ()), min(most or 0, server.max_num_batched_tokens) // 16)
        > MAX_CAPTURE_SIZES
    ):
        raise InputError(f"there are more than {MAX_CAPTURE_SIZES:,} capture sizes", "list fewer")
    switches = server.switches
    splits_tokens = switches["flashcomm1"] or (
        switches["shared_expert_dp"] and server.expert_parallel
    )
    filters = splits_tokens and release.rules.flashcomm_filters_sizes
    return GraphRequest(
        mode=_graph_mode(command, server, release),
        max_num_seqs=server.max_num_seqs,
        budget=server.max_num_batched_tokens,
        query=1 + server.draft_tokens,
        sizes=listed and tuple(command.whole_number(size, name) or 1 for size in listed),
        largest=most,
        is_interactive=command.word("performance-mode") == "interactivity",
        multiple=server.tensor_parallel if filters else 1,
        is_950=chip.npu_arch == ARCH_950,
        draft_method=server.draft_method,
    )


def _graph_mode(command: ServeCommand, server: Server, release: Release) -> str:
    given = command.key(COMPILATION, "cudagraph_mode")
    if given is not None and str(given).upper() not in MODES:
        problem = f"there is no cudagraph_mode {str(given)[:40]!r}"
        raise InputError(problem, suggest(str(given), MODES), command.place(COMPILATION))
    if command.switch("enforce-eager") or (
        server.switches["xlite"] > 1 and not server.draft_tokens
    ):
        return NO_GRAPHS
    if server.switches["xlite"]:
        return release.rules.xlite_mode
    level = command.word("optimization-level") or ""
    return str(given or _MODES_BY_LEVEL.get(level, "FULL_AND_PIECEWISE")).upper()


def _require_of_release(
    command: ServeCommand, server: Server, model: Architecture, release: Release
) -> None:
    rules = release.rules
    if rules.flashcomm_filters_sizes and server.switches["flashcomm1"]:
        off = "unset VLLM_ASCEND_ENABLE_FLASHCOMM1 and remove enable_flashcomm1"
        if server.tensor_parallel == 1:
            raise InputError("FlashComm 1 needs a tensor-parallel size above 1", off)
        if model.experts and not server.expert_parallel:
            problem = "FlashComm 1 needs expert parallelism for a model with experts"
            raise InputError(problem, f"add --enable-expert-parallel, or {off}")
    blocks = rules.refuses_blocking_launches and server.graph_mode != NO_GRAPHS
    if blocks and command.variable("ASCEND_LAUNCH_BLOCKING") == "1":
        problem = "graphs cannot be captured with ASCEND_LAUNCH_BLOCKING=1"
        raise InputError(problem, "unset ASCEND_LAUNCH_BLOCKING")
    for key in command.mapping(ADDITIONAL):
        if rules.refuses_unknown_keys and release.was_run and key not in rules.additional_keys:
            problem = f"vllm-ascend {release.name} refuses the key {key[:60]!r} of --{ADDITIONAL}"
            fix = f"remove it, or rename it: {suggest(key, sorted(rules.additional_keys))}"
            raise InputError(problem, fix, command.place(ADDITIONAL))


def _dashed(key: str) -> str:
    return key.replace("_", "-")
