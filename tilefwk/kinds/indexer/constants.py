"""The indexer's constants. No timing of this kernel is published, so none has been fitted."""

from tilefwk.base.hardware import ARCH_A2
from tilefwk.sim.constants import Constant, CostModel

# From the vendor's copy samples and instruction tables for A2.
_A2 = (
    Constant("launch_us", 1.5, 0.5, 25.0, "starting a mixed kernel"),
    Constant("launch_us_per_core", 0.14, 0.02, 0.5, "for each cube core with its vector cores"),
    Constant("latency_cycles", 200.0, 100.0, 800.0, "a transfer that its consumer waits for"),
    Constant("copy_issue_cycles", 21.0, 10.0, 100.0, "from one short copy to the next"),
    Constant("sync_cycles", 330.0, 100.0, 1500.0, "a hand-off between cores, or a barrier"),
    Constant("cube_tile_cycles", 62.0, 2.0, 450.0, "starting one tile on the cube"),
    Constant("element_cycles", 0.021, 0.016, 0.06, "one fp32 operation on one element"),
    Constant("softmax_cycles", 0.32, 0.1, 1.0, "max, subtract, exp, sum and divide, a key"),
    Constant("hbm_efficiency", 0.8, 0.5, 1.0, "the share of the peak rate that is reached"),
    Constant("overlap", 3.0, 1.5, 8.0, "empirical: how well transfers hide behind compute"),
)
MODEL = CostModel(version=1, declared={ARCH_A2: _A2})
