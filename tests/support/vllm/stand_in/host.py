import os

import torch
from vllm.platforms.interface import Platform, PlatformEnum


class HostPlatform(Platform):
    """Out of tree, as vllm-ascend's is. Layers then fall back to their plain torch form."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    device_control_env_var = "STAND_IN_VISIBLE_DEVICES"
    supported_dtypes = (torch.float32, torch.bfloat16, torch.float16)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "stand_in.worker.HostWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        if vllm_config.model_config:
            vllm_config.model_config.disable_cascade_attn = True

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "stand_in.attention.Backend"

    @classmethod
    def get_device_name(cls, device_id=0):
        return os.environ.get("STAND_IN_CHIP", "Ascend910B2")

    get_device_total_memory = classmethod(lambda cls, device_id=0: 8 << 30)
    get_current_memory_usage = classmethod(lambda cls, device=None: 0)
    num_compute_units = classmethod(lambda cls, device_id=0: 1)
    is_pin_memory_available = classmethod(lambda cls: False)
    support_hybrid_kv_cache = classmethod(lambda cls: True)
    current_device = classmethod(lambda cls: torch.device("cpu"))
    import_kernels = classmethod(lambda cls: None)
    set_device = classmethod(lambda cls, device: None)
    manual_seed_all = classmethod(lambda cls, seed: None)
