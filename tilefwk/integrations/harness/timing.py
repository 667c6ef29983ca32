"""The time of one launch, by device events."""

from collections.abc import Callable
from statistics import median

import torch
import torch_npu

_WARM_UPS, _SAMPLES, _LAUNCHES = 10, 15, 50  # as in the published timings of banks
_LEAST_SAMPLES = 3
_MOST_US = 2e6  # of launches in a run; a legal tiling can be hundreds of times slower
_SWEEPS_AHEAD = 8  # keep the device busy for the 2 ms in which Python queues a sample


class Timer:
    def __init__(self, device: str, l2_bytes: int, *, is_cold: bool) -> None:
        self.device, self._is_cold = device, is_cold
        self._sweep = torch.zeros(2 * l2_bytes // 4, dtype=torch.float32, device=device)

    def time_us(self, launch: Callable[[], object]) -> float:
        """The median of the samples. A cold sample is one launch; a warm one is many in a row."""
        launch()  # may load the kernel
        affordable = int(_MOST_US / max(self._sample_us(launch, 1), 1.0))
        for _ in range(min(_WARM_UPS, affordable // _SAMPLES)):
            launch()
        launches = 1 if self._is_cold else max(1, min(_LAUNCHES, affordable // _SAMPLES))
        most_samples = _LAUNCHES if self._is_cold else _SAMPLES
        samples = max(_LEAST_SAMPLES, min(most_samples, affordable))
        return median(self._sample_us(launch, launches) for _ in range(samples))

    def _sample_us(self, launch: Callable[[], object], launches: int) -> float:
        """Reading twice L2's size empties it, and hides the host's time, which is longer than a
        short kernel's."""
        start, end = (torch_npu.npu.Event(enable_timing=True) for _ in range(2))
        for _ in range(2 if self._is_cold else _SWEEPS_AHEAD):
            self._sweep.sum()
        if not self._is_cold:
            launch()
        start.record()
        for _ in range(launches):
            launch()
        end.record()
        torch_npu.npu.synchronize()
        return 1000 * float(start.elapsed_time(end)) / launches
