"""What differs between the releases of vllm-ascend whose rules were run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata

from tilefwk.base.errors import InputError

DEFAULT_RELEASE = "0.23"  # the stable one
_CANN_SINCE = {"0.30": (9, 2), "0.26": (9, 1), "0.24": (9, 0), "0.23": (9, 1)}


@dataclass(frozen=True)
class Rules:
    release: str
    graphs_by_requests: bool  # else sizes are rounded to whole requests, and may be dropped
    piecewise_sizes_on_950: int | None  # the most that are kept
    flashcomm_filters_sizes: bool  # to multiples of the tensor-parallel size; with its refusals
    refuses_blocking_launches: bool  # ASCEND_LAUNCH_BLOCKING=1 with graphs
    refuses_unknown_keys: bool  # of --additional-config; else it ignores them
    piecewise_cancels: tuple[str, ...]  # keys of `ascend_compilation_config`
    synchronous_drafts: tuple[str, ...]  # methods that turn async scheduling off
    xlite_mode: str
    balance_scheduling_key: str
    additional_keys: frozenset[str]
    unread_variables: Mapping[str, str]  # each with the key that took its place
    unchecked_graph_keys: tuple[str, ...] = ()  # they choose graphs by rules that were not run


# The top-level keys of --additional-config, from each release's ascend_config.py and its users.
_KEYS_OF_BOTH = """
    ascend_compilation_config ascend_fusion_config ascend_log_path dump_config dump_config_path
    enable_balance_scheduling enable_cpu_binding enable_flashcomm1 enable_fused_mc2 enable_kv_nz
    enable_mlapo enable_prefill_mc2 enable_shared_expert_dp enable_sparse_li_c8
    enable_sparse_sfa_c8 enable_transpose_kv_cache_by_block eplb_config finegrained_tp_config
    gdn_prefill_backend mega_moe_max_tokens mix_placement msmonitor_use_daemon
    multistream_dsv4_dsa_overlap multistream_overlap_shared_expert pa_shape_list
    recompute_scheduler_enable refresh rejection_sampler_config weight_nz_mode xlite_graph_config
"""
_KEYS_OF_0_23 = """
    SLO_limits_for_dynamic_batch c8_enable_reshape_optim dp_allreduce_on_npu
    enable_async_exponential enable_dsa_cp enable_flashcomm2_parallel_size enable_hamming_sparse
    enable_matmul_allreduce enable_mc2_hierarchy_comm enable_reduce_sample
    enable_sleep_mode_extra_cleanup hamming_sparse layer_sharding multistream_overlap_gate
    profiling_chunk_config weight_prefetch_config
"""
_KEYS_OF_0_35 = """
    ascend_warmup_config batch_job_sched_config combine_quant_mode enable_force_eplb enable_kvpp
    enable_pcp_embedding_lmhead_weight_sharding enable_pcp_o_proj_weight_sharding
    enable_sp_by_pass enable_sparse_li_c4 enable_sparse_sfa_turboquant expert_offload_config
    force_eplb_peak_to_mean fp8_mode gdn_internal_prefill_checkpoints kda_prefill_backend
    kv_pool_range_debug kvpp_config mc2_comm_alg megamoe_shared_expert_fusion
    mlapo_keep_prefill_weights multistream_engram_overlap npu_op_timeout_seconds num_head_replica
    pd_head_ratio pd_tp_ratio quantized_all_reduce_config rl_config runtime_config
    runtime_config_hot_reload runtime_config_path runtime_dump_dir runtime_report_dir
    scheduler_config sfa_dcp_force_tmajor_restore shared_engram short_request_first_config
    sparse_kv_offload_config torch_npu_profiler_with_stack
"""

RULES = (
    Rules(
        release="0.23",
        graphs_by_requests=False,
        piecewise_sizes_on_950=4,
        flashcomm_filters_sizes=True,
        refuses_blocking_launches=True,
        refuses_unknown_keys=False,
        piecewise_cancels=("enable_npugraph_ex", "enable_static_kernel"),
        synchronous_drafts=("ngram",),
        xlite_mode="FULL_DECODE_ONLY",
        balance_scheduling_key="enable_balance_scheduling",
        additional_keys=frozenset((_KEYS_OF_BOTH + _KEYS_OF_0_23).split()),
        unread_variables={},
    ),
    Rules(
        release="0.35",
        graphs_by_requests=True,
        piecewise_sizes_on_950=None,
        flashcomm_filters_sizes=False,
        refuses_blocking_launches=False,
        refuses_unknown_keys=True,
        piecewise_cancels=(),
        synchronous_drafts=(),
        xlite_mode="PIECEWISE",
        balance_scheduling_key="scheduler_config.enable_balance_scheduling",
        additional_keys=frozenset((_KEYS_OF_BOTH + _KEYS_OF_0_35).split()),
        unread_variables={
            "VLLM_ASCEND_ENABLE_NZ": "weight_nz_mode",
            "VLLM_ASCEND_ENABLE_FUSED_MC2": "enable_fused_mc2",
            "VLLM_ASCEND_BALANCE_SCHEDULING": "scheduler_config.enable_balance_scheduling",
        },
        unchecked_graph_keys=(
            "decode_cudagraph_capture_request_sizes",
            "max_decode_cudagraph_capture_requests",
            "prefill_cudagraph_capture_token_sizes",
            "max_prefill_cudagraph_capture_tokens",
            "max_decode_cudagraph_capture_tokens",
        ),
    ),
)


@dataclass(frozen=True)
class Release:
    name: str  # such as 0.27
    rules: Rules  # of the nearest release that was run
    origin: str  # why this one, in words

    @property
    def was_run(self) -> bool:
        return self.name == self.rules.release

    @property
    def warning(self) -> str:
        nearest = f"those of the nearest release, {self.rules.release}, stand in"
        return (
            "" if self.was_run else f"The rules of vllm-ascend {self.name} were not run; {nearest}."
        )


def choose_release(given: object = None) -> Release:
    """Return the given release, else the installed one, else the stable one."""
    origin = "as given"
    if given is None:
        try:
            given, origin = metadata.version("vllm-ascend"), "installed here"
        except metadata.PackageNotFoundError:
            given, origin = DEFAULT_RELEASE, "assumed; see --release"
    if not (found := re.match(r"[vV]?(\d{1,3})\.(\d{1,3})(?!\d)", str(given).strip())):
        raise InputError(f"{str(given)[:40]!r} is not a release", "write it as 0.23", "--release")
    name = f"{int(found[1])}.{int(found[2])}"
    nearest = min(RULES, key=lambda rules: abs(_position(rules.release) - _position(name)))
    return Release(name, nearest, origin)


def cann_of(release: str) -> tuple[int, int]:
    """Return the version of CANN that a release of vllm-ascend, such as 0.30, is built on."""
    later = (cann for first, cann in _CANN_SINCE.items() if _position(release) >= _position(first))
    return next(later, (8, 5))


def _position(release: str) -> int:
    major, minor = release.split(".")
    return 1000 * int(major) + int(minor)
