"""`python -m tilefwk.integrations.harness REQUEST.json`, or `--probe` in place of the file."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

# With any of these set, the host's time would be measured.
_SLOWING = ("ASCEND_GLOBAL_LOG_LEVEL", "ASCEND_SLOG_PRINT_TO_STDOUT", "ASCEND_LAUNCH_BLOCKING")


def run(request: dict[str, Any]) -> dict[str, Any]:
    folder, call = Path(request["output_folder"]), request["call"]
    _prepare_environment(folder, request["bank"])
    import torch
    import torch_npu

    from tilefwk.integrations.harness.tensors import WrongResultError
    from tilefwk.integrations.harness.timing import Timer

    form = import_module(f"tilefwk.integrations.harness.{call['form']}")
    os.chdir(folder)  # CANN leaves files in the current folder
    device = f"npu:{request['device']}"
    torch_npu.npu.set_device(device)
    torch.manual_seed(0)
    timer = Timer(device, request["chip"]["l2_bytes"], is_cold=request["op"]["l2"] == "cold")
    order = {"order": request["order"]} if request["order"] else {}
    try:
        time_us = form.time_us(timer, **call["arguments"], **order)
    except WrongResultError as error:
        return {"correct": False, "reason": str(error)}
    return {"time_us": time_us} | ({} if call["form"] == "function" else {"correct": True})


def _prepare_environment(folder: Path, bank: dict[str, str]) -> None:
    """CANN reads these once. Without a record the bank is empty, which hides the user's own."""
    own_bank, cache = folder / "bank", folder / "cache"
    own_bank.mkdir()
    cache.mkdir()
    if "record" in bank:
        file = own_bank / bank["file"]
        file.parent.mkdir(parents=True)
        file.write_text(bank["record"] + "\n")
    os.environ["TUNE_BANK_PATH"] = bank.get("folder", str(own_bank))
    os.environ["ASCEND_CACHE_PATH"] = str(cache)
    for variable in _SLOWING:
        os.environ.pop(variable, None)


def main(first: str) -> None:
    try:
        if first == "--probe":
            from tilefwk.integrations.harness.probe import probe

            reply = probe()
        else:
            reply = run(json.loads(Path(first).read_bytes()))
    except Exception as error:  # noqa: BLE001 (the last line is reported, and CANN's say little)
        first_line = str(error).strip().partition("\n")[0]
        sys.exit(f"{type(error).__name__}: {first_line}"[:190])
    print(f"\n{json.dumps(reply)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
