"""The device's time for one launch, by events, with the host's time to launch it hidden.

Events join the same queue as launches, so they count the host's time too unless the device is
still busy with older work when the host has queued the whole sample. That work is a number of
sweeps over a buffer of twice L2's size, which also empty L2.
"""

import math
from collections.abc import Callable
from statistics import median

import torch
import torch_npu

_WARM_UPS, _SAMPLES, _LAUNCHES = 10, 15, 50  # as in the published timings of banks
_LEAST_SAMPLES = 3
_MOST_US = 2e6  # of launches in a run; a legal tiling can be hundreds of times slower
_LEAST_SWEEPS = 2  # empty L2
_MOST_COVER_US = 4e6
_BUFFER_SIZES = (2, 4, 8, 16)  # times L2's
_HOST_BOUND = "the host launches too slowly to time the device; stop what else keeps it busy"


class Timer:
    def __init__(self, device: str, l2_bytes: int, *, is_cold: bool) -> None:
        self.device, self._is_cold = device, is_cold
        # A sweep keeps the device ahead only by as much as it outlasts its own launch.
        launch_us = self._sweep_us(1)
        for size in _BUFFER_SIZES:
            self._cover_us = self._sweep_us(size * l2_bytes // 4) - launch_us
            if self._cover_us > launch_us:
                return
        raise RuntimeError(_HOST_BOUND)

    def time_us(self, launch: Callable[[], object]) -> float:
        """Returns the median sample. A cold sample is one launch; a warm one is many in a row."""
        launch()  # may load the kernel
        affordable = int(_MOST_US / max(self._sample_us(launch, 1, _LEAST_SWEEPS), 1.0))
        for _ in range(min(_WARM_UPS, affordable // _SAMPLES)):
            launch()
        launches = 1 if self._is_cold else max(1, min(_LAUNCHES, affordable // _SAMPLES))
        samples = max(_LEAST_SAMPLES, min(_LAUNCHES if self._is_cold else _SAMPLES, affordable))

        def median_us(sweeps: int, count: int = _LEAST_SAMPLES) -> float:
            return median(self._sample_us(launch, launches, sweeps) for _ in range(count))

        # While the host's time shows, a sample falls by all the cover that is added. The cover
        # starts at half a sample, so that no noise can hide such a fall.
        first_us = self._sample_us(launch, launches, _LEAST_SWEEPS)
        sweeps = max(_LEAST_SWEEPS, math.ceil(min(first_us, _MOST_US) / 2 / self._cover_us))
        before_us = median_us(sweeps)
        while (added_us := sweeps * self._cover_us) < _MOST_COVER_US:
            sweeps *= 2
            if (sample_us := median_us(sweeps, samples)) > before_us - added_us / 4:
                return sample_us / launches
            before_us = sample_us
        raise RuntimeError(_HOST_BOUND)

    def _sweep_us(self, elements: int) -> float:
        """Makes the buffer this large, and returns the time of one sweep in a row of them."""
        self._buffer = torch.zeros(elements, dtype=torch.float32, device=self.device)
        rows_us = (self._sample_us(self._buffer.sum, _WARM_UPS, 0) for _ in range(_LEAST_SAMPLES))
        return median(rows_us) / _WARM_UPS

    def _sample_us(self, launch: Callable[[], object], launches: int, sweeps: int) -> float:
        start, end = (torch_npu.npu.Event(enable_timing=True) for _ in range(2))
        for _ in range(sweeps):
            self._buffer.sum()
        if not self._is_cold:
            launch()
        start.record()
        for _ in range(launches):
            launch()
        end.record()
        torch_npu.npu.synchronize()
        return 1000 * float(start.elapsed_time(end))
