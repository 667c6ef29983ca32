"""The constants of the table's forms. A fit starts from round figures, and may move each far."""

from dataclasses import replace
from pathlib import Path

from tilefwk.base.hardware import ARCH_950, ARCH_A2
from tilefwk.sim.constants import Constant, CostModel


def _near(name: str, value: float, meaning: str) -> Constant:
    return Constant(name, value, value / 4, value * 4, meaning)


def _share(name: str, meaning: str) -> Constant:
    return Constant(name, 0.7, 0.2, 1.0, f"the share of HBM's peak rate at which {meaning}")


_KERNELS = (
    _near("attention_start_us", 30.0, "starting a sparse attention"),
    _near("gather_key_us", 0.03, "a cube core gathers one key of 576 values"),
    _near("window_pass_us", 2.0, "a cube core attends to one run of up to 128 keys"),
    _near("indexer_start_us", 30.0, "starting an indexer"),
    _near("indexer_pair_cycles", 6.0, "a cube core scores one key for one query"),
    _share("keys_hbm_share", "contiguous keys are read"),
    _near("compressor_start_us", 40.0, "starting a compressor"),
    _near("product_tflops", 100.0, "the rate of the products inside a fused kernel"),
    _near("mix_start_us", 30.0, "starting HcPre"),
    _near("mix_value_us", 6e-6, "HcPre, for one value of one stream"),
    _near("spread_start_us", 6.0, "starting HcPost"),
    _near("spread_value_us", 6e-6, "HcPost, for one value of one stream"),
    _near("recurrent_start_us", 15.0, "starting the recurrent delta rule"),
    _share("state_hbm_share", "recurrent states are read and written"),
    _near("chunk_head_us", 0.02, "the chunked delta rule, for one token of a head of 128"),
    _near("chunk_host_us", 2000.0, "the host's time, where that rule runs as many kernels"),
    _near("convolution_start_us", 3.0, "starting a vector kernel; no timing is this short"),
    _near("convolution_value_us", 1.08e-5, "the causal convolution, for one value; one timing"),
    _near("experts_start_us", 100.0, "starting the fused MoE, with its exchanges"),
    _share("experts_hbm_share", "the fused MoE reads its weights"),
)
_BETWEEN_CHIPS = (
    _near("mesh_floor_us", 30.0, "A2: the least time of a collective, before `mesh_growth`"),
    _near("mesh_latency_us", 15.0, "A2: one pass over the mesh, before `mesh_growth`"),
    _near("mesh_growth", 0.6, "A2: both grow with the ranks to this power"),
    _near("mesh_link_gbps", 17.0, "A2: the rate of the link between two cards"),
    _near("switch_latency_us", 2.5, "A3: a small collective, before `switch_growth`"),
    _near("exchange_latency_us", 5.0, "A3: an all-to-all, before `switch_growth`"),
    _near("switch_growth", 0.5, "A3: both grow with the ranks to this power"),
    _near("small_gbps", 90.0, "A3: the rate of a small buffer"),
    _near("large_start_us", 100.0, "A3: starting the algorithm for large buffers"),
    _near("large_gbps", 350.0, "A3: its rate while that start counts"),
    _near("steady_gbps", 180.0, "A3: its rate on the largest buffers"),
    _near("exchange_gbps", 140.0, "A3: the rate of an all-to-all"),
    _near("pair_share", 0.6, "A3: the share of those rates that two ranks reach"),
    _near("dispatch_start_us", 30.0, "A3: starting the dispatch or the combine of experts"),
    _near("dispatch_value_us", 1.4e-5, "A3: either of them, for one value sent to one expert"),
)
# The 950 has a single timing for each of these, and none for the others.
_OF_950 = {"gather_key_us": 0.0122, "chunk_head_us": 0.0036, "convolution_value_us": 2e-6}
_KERNELS_950 = tuple(
    replace(each, physical=_OF_950[each.name], low=_OF_950[each.name] / 4)
    if each.name in _OF_950
    else each
    for each in _KERNELS
)

MODEL = CostModel(
    version=1,
    declared={ARCH_A2: _KERNELS + _BETWEEN_CHIPS, ARCH_950: _KERNELS_950},
    fitted_file=Path(__file__).with_name("fitted.json"),
)
