"""A stand-in for torch_npu, for tests alone: tensors stay on the CPU, and a made-up clock runs.

Like MatMulV3 it reads the bank once, and finds a record by the sizes, types and strides of a call.
STAND_IN_NPU holds its settings as JSON:

chip, devices   the name of its devices, and how many there are
bank            "ignored"
fault           what any record but a canary does: "wrong", "unwritten", "hang" or "crash"
attention       "balances", or "mixes" requests up that are not in the given order
broken          the devices on which every launch fails
record_us       the time of a product under any record but a canary
noise           the share by which two in three processes that have a record are slower
host_us         what the host takes to queue one launch
log             a file that gets a line for each process that launches
"""

import json
import os
import signal
import time
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

__version__ = "0.0"
_SETTINGS = json.loads(os.environ.get("STAND_IN_NPU", "{}"))
_CHIP, _CORES = _SETTINGS.get("chip", "Ascend910B3"), 20
_STOCK_US, _RECORD_US, _CANARY_US, _FUNCTION_US = (
    1000.0,
    _SETTINGS.get("record_us", 800.0),
    3000.0,
    50.0,
)
if "noise" in _SETTINGS and Path(_SETTINGS["log"]).read_text().count('"records": 1') % 3:
    _RECORD_US *= 1 + _SETTINGS["noise"]
_state = SimpleNamespace(clock_us=0.0, host_us=0.0, device=None, is_logged=False, is_timing=False)
_results, _in_nz, _buffers = {}, set(), {}
_SWEPT_IN_A_US = 400_000  # fp32 elements, at 1.6 TB/s


def _launch(time_us):
    """The device starts a kernel once the host has queued it, and the one before has ended."""
    _state.host_us += _SETTINGS.get("host_us", 5)
    _state.clock_us = max(_state.clock_us, _state.host_us) + time_us


def _synchronize():
    _state.host_us = _state.clock_us


def _log(**facts):
    if _state.device in _SETTINGS.get("broken", ()):
        raise RuntimeError("the device is lost\n[ERROR] ERR99999 UNKNOWN application exception")
    if not _state.is_logged and "log" in _SETTINGS:
        _state.is_logged = True
        with Path(_SETTINGS["log"]).open("a") as file:
            print(json.dumps(facts | {"pid": os.getpid(), "device": _state.device}), file=file)


@cache
def _records():
    folder = Path(os.environ["TUNE_BANK_PATH"])
    assert folder.is_dir() and not any(Path(os.environ["ASCEND_CACHE_PATH"]).iterdir())
    file = folder / _CHIP / "unified_bank" / f"{_CHIP}_{_CORES}_AiCore_MatMulV3_runtime_kb.json"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def _knowledge(a, b, bias):
    sizes = {"m": a.shape[0], "k": a.shape[1], "n": b.shape[1]}
    key = {"a_dtype": int(a.dtype != torch.float32), "bias_flag": bias is not None}
    key |= {"trans_a_flag": a.stride(1) != 1, "trans_b_flag": b.stride(1) != 1}
    key["b_format"] = 29 if b.data_ptr() in _in_nz else 2
    for axis, size in sizes.items():
        unit = 8 if axis == "k" and a.dtype == torch.float32 else 16
        key |= {axis: -(-size // unit) * unit, f"{axis}_align_flag": size % unit == 0}
    found = (each["knowledge"] for each in _records() if key.items() <= each["info_dict"].items())
    return None if _SETTINGS.get("bank") == "ignored" else next(found, None)


def _product(a, b, bias, out):
    record = _knowledge(a, b, bias)
    is_canary = bool(record) and record["usedCoreNum"] <= _CORES // 4
    _log(records=len(_records()), knowledge=record, is_canary=is_canary, least=float(a[0].min()))
    fault = _SETTINGS.get("fault") if record and not is_canary else None
    if fault == "hang":
        time.sleep(600)
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if "product" not in _results:
        summed = record["singleCoreK"] if record and not record["tilingEnable"] else None
        result = a[:, :summed].float() @ b[:summed].float() + (0 if bias is None else bias.float())
        if fault == "wrong":
            result[-1, -1] += a.shape[1] ** 0.5
        _results["product"] = result
    written = slice(-1 if fault == "unwritten" else None)
    out[written] = _results["product"][written]
    _launch(_CANARY_US if is_canary else _RECORD_US if record else _STOCK_US)
    return out


def npu_fused_infer_attention_score(query, key, value, **call):
    ends, kv_lens = call["actual_seq_lengths"], call["actual_seq_lengths_kv"]
    kv_heads, table = call["num_key_value_heads"], call["block_table"]
    assert call["input_layout"] == "TND" and ends[-1] == len(query)
    assert ("atten_mask" in call) == bool(call["sparse_mode"])
    if (known := ("attention", query.data_ptr())) not in _results:
        outputs = []
        for (first, end), pages, length in zip(pairwise([0, *ends]), table, kv_lens, strict=True):
            keys, values = (
                each[pages].flatten(0, 1)[:length].unflatten(1, (kv_heads, -1)).float()
                for each in (key, value)
            )
            queries = query[first:end].float().unflatten(1, (kv_heads, -1))
            weights = torch.einsum("qngd,knd->qngk", queries * call["scale"], keys).softmax(-1)
            outputs.append(torch.einsum("qngk,knd->qngd", weights, values).flatten(1, 2))
        is_given = bool((table[:, 0].diff() > 0).all())
        is_mixed = _SETTINGS.get("attention") == "mixes" and not is_given
        _results[known] = torch.cat(outputs[::-1] if is_mixed else outputs).to(query.dtype)
    _log(requests=len(kv_lens))
    seats = _CORES // kv_heads
    busiest = max(sum(kv_lens[seat::seats]) for seat in range(seats))
    _launch(sum(kv_lens) if _SETTINGS.get("attention") == "balances" else busiest)
    return _results[known], None


def npu_rms_norm(x, gamma):
    _log(function="npu_rms_norm")
    _launch(_FUNCTION_US)
    assert x.shape[-1:] == gamma.shape
    return x, None


def npu_format_cast(tensor, _format):
    assert npu.config.allow_internal_format and tensor.is_contiguous()
    _in_nz.add(tensor.data_ptr())
    return tensor


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        def is_npu(each):
            return isinstance(each, str) and each.startswith("npu:")

        arguments = ["cpu" if is_npu(each) else each for each in arguments]
        keywords = {name: "cpu" if is_npu(v) else v for name, v in (keywords or {}).items()}
        if function is torch.zeros:  # only the buffer that empties L2 is made so
            _buffers[buffer := function(1)] = arguments[0]
            return buffer
        if function is torch.Tensor.sum and arguments[0] in _buffers:
            return _launch(1 + _buffers[arguments[0]] / _SWEPT_IN_A_US)
        if function is torch.matmul and "out" in keywords:
            return _product(*arguments, None, keywords["out"])
        if function is torch.nn.functional.linear:
            return _product(arguments[0], arguments[1].t(), arguments[2], keywords["out"])
        name = getattr(function, "__name__", "")
        if _state.is_timing and not _results and not name.startswith("__"):
            _log(function=name)
            _launch(_FUNCTION_US)
        return function(*arguments, **keywords)


class _Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.at_us = _state.clock_us
        _state.is_timing = not _state.is_timing

    def elapsed_time(self, end):
        return (end.at_us - self.at_us) / 1000


def _set_device(device):
    _state.device = int(device.removeprefix("npu:"))
    _OnTheHost().__enter__()


npu = SimpleNamespace(
    Event=_Event,
    config=SimpleNamespace(allow_internal_format=False),
    device_count=lambda: _SETTINGS.get("devices", 2),
    get_device_name=lambda _index: _CHIP,
    is_available=lambda: bool(npu.device_count()),
    set_device=_set_device,
    synchronize=_synchronize,
)
