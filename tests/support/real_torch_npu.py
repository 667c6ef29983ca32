"""Running the harness on the real torch-npu package, with `meta` tensors and an empty CANN.

That checks names, types and output shapes, but neither CANN's own limits nor any number.
"""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

PACKAGE = Path(__file__).resolve().parents[2] / ".venv/torch-npu"
_EMPTY = ("hccl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph")
_TEXTS = {"aclGetRecentErrMsg": "", "aclrtGetSocName": "Ascend910B2"}


def replies(requests, folder):
    """The probe's reply and each request's, from a process of its own."""
    import pytest

    if not (PACKAGE.is_dir() and shutil.which("gcc")):
        pytest.skip("needs gcc, and the torch-npu that `make test` installs")
    _build_cann(folder)
    variables = {"PYTHONPATH": PACKAGE, "LD_LIBRARY_PATH": folder, "TMPDIR": folder}
    variables |= {"ASCEND_HOME_PATH": folder, "ASCEND_OPP_PATH": folder / "opp"}
    done = subprocess.run(
        [sys.executable, "-P", __file__],
        input=json.dumps(requests),
        env=os.environ | variables,
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def _build_cann(folder):
    """Every function of CANN that the package links to does nothing, and reports success."""
    package = PACKAGE / "torch_npu"
    names = ("libtorch_npu.so", "libtensorpipe.so", "libnpu_profiler.so")
    files = [*package.glob("_C*.so"), *(package / "lib" / name for name in names)]
    undefined = subprocess.check_output(["nm", "-D", "-u", *files], text=True)
    functions = [
        f'const char *{name}() {{ return "{_TEXTS[name]}"; }}'
        if name in _TEXTS
        else f"int {name}() {{ return 0; }}"
        for name in sorted({*re.findall(r" ((?:acl|rt|Msprof)\w+)", undefined), *_TEXTS})
    ]
    for name, source in {"ascendcl": "\n".join(functions), **dict.fromkeys(_EMPTY, "")}.items():
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / f"lib{name}.so"]
        subprocess.run(command, input=source, text=True, check=True)
    for name in ("opp/built-in", "runtime", "compiler"):
        (folder / name).mkdir(parents=True)


def _answering(owner, name, answer=lambda *_, **__: None):
    """Replaces what needs a device, but holds each call to the real signature."""
    signature = inspect.signature(getattr(owner, name))

    def function(*arguments, **keywords):
        signature.bind(*arguments, **keywords)
        return answer(*arguments, **keywords)

    mock.patch.object(owner, name, function).start()


def _main():
    import torch
    import torch_npu
    from torch.overrides import TorchFunctionMode

    from tilefwk.integrations.harness import attention, product, timing
    from tilefwk.integrations.harness.__main__ import run
    from tilefwk.integrations.harness.probe import probe

    class OnMeta(TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), keywords=None):
            def moved(each):
                return "meta" if isinstance(each, str) and each == "npu:0" else each

            if function is torch.Tensor.cpu:
                return torch.zeros_like(arguments[0], device="cpu")
            named = {name: moved(each) for name, each in (keywords or {}).items()}
            return function(*map(moved, arguments), **named)

    def require_alike(output, expected, *_):
        assert output.shape == expected.shape

    def timed(timer, launch, time_us=timing.Timer.time_us):
        output = result[0] if isinstance(result := launch(), tuple) else result
        reply["output"] = output.shape, str(output.dtype)
        return time_us(timer, launch)

    npu, library = torch_npu.npu, torch.library.Library("npu", "IMPL")
    library.impl(
        "npu_format_cast", lambda tensor, *_, **__: tensor, "Meta"
    )  # it has no such kernel
    attention.require_close = product.require_close = require_alike
    timing.Timer.time_us = timed
    for name in ("set_device", "synchronize"):
        _answering(npu, name)
    _answering(npu.Event, "record")
    _answering(npu.Event, "elapsed_time", lambda *_: next(times_ms, 300.0))
    runs = []
    for request in json.load(sys.stdin):
        reply, times_ms = {}, iter([0.01] * 3)  # the first are of sweeps over nothing
        try:
            with OnMeta():
                reply |= run(request | {"device": "0", "output_folder": tempfile.mkdtemp()})
        except (RuntimeError, TypeError) as error:
            reply["error"] = str(error)
        runs.append(reply)
    _answering(npu, "is_available", lambda: True)
    _answering(npu, "device_count", lambda: 1)
    _answering(npu, "get_device_name", lambda *_: "Ascend910B2")
    print(f"\n{json.dumps({'runs': runs, 'probe': probe()})}")


if __name__ == "__main__":
    _main()
