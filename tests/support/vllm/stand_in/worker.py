"""vLLM's own GPU worker and runners, the ones that vllm-ascend extends, on host tensors."""

# ruff: noqa: E402  # vLLM must find the pretended device when it is imported
from stand_in import device

device.install()

import os
import sys
from contextlib import nullcontext
from importlib import import_module

import torch
from vllm.distributed import get_pp_group
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes


class HostWorker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        if os.environ.get("STAND_IN_RANK_WITHOUT_PLUGIN") == str(self.rank):
            sys.modules["tilefwk.integrations.vllm.ranks"] = None  # which makes its import fail
        if os.environ.get("STAND_IN_RANK_THAT_IGNORES_ORDERS") == str(self.rank):
            import_module("tilefwk.integrations.vllm.ranks").arrange = device.nothing
        if self.model_config.is_hybrid:
            from stand_in import hybrid

            hybrid.install()
        is_newer = getattr(self.vllm_config, "use_v2_model_runner", True)
        self.model_runner = (_newer if is_newer else _older)()(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes or 256 << 20

    def compile_or_warm_up_model(self):
        runner = self.model_runner  # the older one makes this buffer in a warm-up, which we skip
        if runner.intermediate_tensors is None and not get_pp_group().is_first_rank:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, self.model_config.dtype, self.device
            )
        return CompilationTimes(language_model=0.0, encoder=0.0)


def _older():
    from vllm.v1.worker.block_table import BlockTable
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    def slots(table, num_reqs, starts, positions):
        rows = torch.repeat_interleave(starts[: num_reqs + 1].diff().long())
        pages = table.block_table.gpu[rows, positions // table.block_size].long()
        table.slot_mapping.gpu[: len(rows)] = (
            pages * table.block_size + positions % table.block_size
        )

    BlockTable.compute_slot_mapping = slots  # the one Triton kernel of a plain step
    return GPUModelRunner


def _newer():
    """Its Triton kernels run in Triton's interpreter. Only mapped host memory is replaced."""
    from vllm.v1.worker.gpu import buffer_utils

    buffer_utils.is_uva_available = lambda: True
    buffer_utils.get_accelerator_view_from_cpu_tensor = lambda tensor: tensor
    zeros = torch.zeros
    torch.zeros = lambda *sizes, pin_memory=False, **named: zeros(*sizes, **named)
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    return GPUModelRunner
