"""AutoFuse's strategy settings. Fields carry the vendor's names, which are also the flag keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AutoFuseConfig:
    # Profile-guided optimisation
    autofuse_enable_pgo: bool = False
    autofuse_pgo_algo: str = "core_select"
    autofuse_pgo_step_max: int = 16
    autofuse_pgo_topn: int = 5

    # ATT, the auto-tiler that gives vector kernels their baseline
    autofuse_att_algorithm: str = "AxesReorder"
    max_iter_num: int = 1000
    att_accuracy_level: int = 1
    att_enable_small_shape_strategy: bool = False
    att_enable_multicore_ub_tradeoff: bool = False
    att_ub_threshold: int = 20  # percent
    att_corenum_threshold: int = 40  # percent
    att_profiling: bool = False
    autofuse_enable_tiling_cache: bool = False
    force_schedule_result: int = -1
    force_tiling_case: str = ""
    force_template_op_name: str = ""

    # Lowering and fusion
    max_fused_loop_ops: int = 64
    max_fused_loop_loads: int = 4
    max_k_for_vectorize_mm: int = 256
    recomputation_threshold: int = 1
    max_fuse_rounds: int = 10
    max_proximity: int = 64
    max_fusion_size: int = 64
