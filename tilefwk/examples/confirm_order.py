"""Confirm or refute, on your NPU and in a minute, that the order of requests changes the time.

It times one attention call with its long requests on the same cores, and then spread over all.
Run it where vllm-ascend runs: python confirm_order.py. The exit code is 0 if the model holds.
"""

import argparse
import sys
import time

import torch
import torch_npu

import tilefwk
from tilefwk.base.hardware import find_chip

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE = 32, 4, 128, 128
LEAST_GAIN = 1.1  # below it, the two times count as equal
TOLERANCE = 0.01  # of bf16 outputs


class Batch:
    """Decodes with pages of their own, which stay where they are in every order."""

    def __init__(self, kv_lens: list[int], device: str, mode: int) -> None:
        self.kv_lens, self.mode = kv_lens, mode
        pages = torch.tensor([-(-length // PAGE) for length in kv_lens])
        own = torch.arange(int(pages.max())).minimum(pages[:, None] - 1)
        self.table = ((pages.cumsum(0) - pages)[:, None] + own).int().to(device)
        shape = (2, int(pages.sum()), PAGE, KV_HEADS * HEAD_DIM)
        self.key, self.value = torch.randn(shape, dtype=torch.bfloat16, device=device)
        self.query = torch.randn(len(kv_lens), Q_HEADS, HEAD_DIM).bfloat16().to(device)
        self.mask = torch.ones(2048, 2048).triu(1).to(device, torch.int8) if mode else None

    def timed(self, order: list[int], calls: int) -> tuple[float, torch.Tensor]:
        """The microseconds a call, and the output in the batch's own order."""
        query = self.query[order]
        arguments = {
            "atten_mask": self.mask,
            "block_table": self.table[order],
            "input_layout": "TND",
            "block_size": PAGE,
            "actual_seq_lengths": list(range(1, len(order) + 1)),
            "actual_seq_lengths_kv": [self.kv_lens[each] for each in order],
            "num_key_value_heads": KV_HEADS,
            "num_heads": Q_HEADS,
            "scale": HEAD_DIM**-0.5,
            "sparse_mode": self.mode,
        }
        for count in (3, calls):  # the first few warm up
            started = time.perf_counter()
            for _ in range(count):
                output, _ = torch_npu.npu_fused_infer_attention_score(
                    query, self.key, self.value, **arguments
                )
            torch_npu.npu.synchronize()
        time_us = 1e6 * (time.perf_counter() - started) / calls
        return time_us, output.float().cpu()[torch.tensor(order).argsort()]

    def simulated_us(self, order: list[int], soc: str) -> float:
        op = tilefwk.make_op(
            kind="attention",
            layout="TND",
            q_heads=Q_HEADS,
            kv_heads=KV_HEADS,
            head_dim=HEAD_DIM,
            page_size=PAGE,
            sparse_mode=self.mode,
            q_lens=1,
            kv_lens=[self.kv_lens[each] for each in order],
        )
        return tilefwk.estimate(tilefwk.make_workload([op], soc)).time_us


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="npu:0")
    parser.add_argument("--soc", help="the chip, if not the name that the device gives")
    parser.add_argument("--mode", type=int, choices=(0, 3), default=3, help="the mask mode")
    parser.add_argument("--keys", type=int, nargs=2, default=(32768, 1024), help="long and short")
    parser.add_argument("--calls", type=int, default=50)
    given = parser.parse_args()
    if given.device.startswith("npu"):
        torch_npu.npu.set_device(given.device)
    soc, (long, short) = given.soc or torch_npu.npu.get_device_name(), given.keys
    try:
        seats = find_chip(soc).cube_cores // KV_HEADS
    except tilefwk.InputError as error:
        parser.error(f"{error} (give it with --soc)")
    stacked = list(range(seats * seats))
    batch = Batch([short if at % seats else long for at in stacked], given.device, given.mode)
    spread = sorted(stacked, key=lambda at: -batch.kv_lens[at])
    times_us, outputs = zip(*(batch.timed(o, given.calls) for o in (stacked, spread)), strict=True)
    for name, order, time_us in zip(
        ("stacked", "spread"), (stacked, spread), times_us, strict=True
    ):
        print(
            f"{name}: {time_us:,.0f} us measured, {batch.simulated_us(order, soc):,.0f} simulated"
        )
    if not torch.allclose(*outputs, rtol=TOLERANCE, atol=TOLERANCE * float(outputs[0].std())):
        print("Refuted: the outputs differ between the two orders. Leave TILEFWK_ORDER unset.")
        return 1
    gain = times_us[0] / times_us[1]
    verdict = "Confirmed" if gain >= LEAST_GAIN else "Refuted"
    print(f"{verdict}: the outputs agree, and the order makes this one call {gain:.2f}x as fast.")
    return int(gain < LEAST_GAIN)


if __name__ == "__main__":
    sys.exit(main())
