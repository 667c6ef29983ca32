"""What is installed, and which devices there are. It launches nothing."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch_npu


def probe() -> dict[str, Any]:
    count = torch_npu.npu.device_count() if torch_npu.npu.is_available() else 0
    return {
        "device_count": count,
        "chip": torch_npu.npu.get_device_name(0) if count else "",  # the same for every index
        "cann": _cann_version(),
        "torch_npu": str(torch_npu.__version__),
        "is_npu": hasattr(torch_npu, "_C"),  # the extension through which it drives a device
    }


def _cann_version() -> str:
    """Returns the version of the toolkit that set_env.sh has chosen; empty if none tells it."""
    home = os.environ.get("ASCEND_HOME_PATH")
    for file in sorted(Path(home).glob("*-linux/ascend_*_install.info")) if home else ():
        if found := re.search(r"^version=(\S+)", file.read_text(errors="replace"), re.MULTILINE):
            return found[1]
    if (version := getattr(torch.version, "cann", None)) and version != "not known":
        return str(version)
    with suppress(AttributeError, RuntimeError):  # older releases cannot ask the library
        return str(torch_npu.npu.utils.get_cann_version("CANN"))
    return ""
