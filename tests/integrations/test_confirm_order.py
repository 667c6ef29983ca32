"""The example that proves an order's gain, with a stand-in for torch_npu on the CPU."""

import runpy
import sys
import time
from types import SimpleNamespace

import pytest

from support.reference import ROOT

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("device", "exit_code", "verdict"),
    [
        ("deals by position", 0, "Confirmed: the outputs agree"),
        ("balances", 1, "Refuted: the outputs agree"),
        ("mixes requests up", 1, "Refuted: the outputs differ"),
    ],
)
def test_the_verdict_follows_the_device(monkeypatch, capsys, device, exit_code, verdict):
    clock = [0.0]

    def attention(query, _key, value, *, block_table, actual_seq_lengths_kv, **_):
        lengths = actual_seq_lengths_kv
        busiest = max(sum(lengths[seat::6]) for seat in range(6))
        clock[0] += 1e-6 * (sum(lengths) if device == "balances" else busiest)
        last_pages = block_table[range(36), [(length - 1) // 128 for length in lengths]]
        assert len(set(last_pages.tolist())) == 36
        output = query + value[last_pages, 0, :128][:, None]
        return output.flip(0) if device == "mixes requests up" else output, None

    npu = SimpleNamespace(synchronize=lambda: None, get_device_name=lambda: "Ascend910B2")
    stand_in = SimpleNamespace(npu=npu, npu_fused_infer_attention_score=attention)
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(sys, "argv", ["", "--device", "cpu", "--keys", "300", "20", "--calls", "2"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(ROOT / "examples/confirm_order.py"), run_name="__main__")
    assert stopped.value.code == exit_code
    assert verdict in capsys.readouterr().out
