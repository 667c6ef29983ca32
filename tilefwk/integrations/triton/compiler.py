"""Whether a kernel fits a chip's buffers, by the vendor's compiler. It needs no NPU and no CANN."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from tilefwk.base.errors import InputError, StoreError, TilefwkError, suggest
from tilefwk.base.hardware import Chip, find_chip
from tilefwk.base.hardware.chip import ARCH_950
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.failures import first_error, last_overflow
from tilefwk.integrations.triton.source import Sources, python_function, syntax_tree
from tilefwk.storage.database import SHORT_WAIT_SECONDS, Database
from tilefwk.storage.verdicts import read_verdict, save_verdict

TIMEOUT_SECONDS = 60.0  # the slowest real kernel that is known, an unrolled one, takes 14
_PACKAGES = ("ascendnpu-ir", "triton-ascend")
_INSTALL = "pip install triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11"
# Without CANN the step after memory planning fails, and that is how a fit shows.
_PLANNED = ("External hivmc run fails", "Cannot find hivmc-a5")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    verdict: Literal["fits", "overflow", "error"]
    compiler: str  # the packages and their versions
    buffer: str | None = None  # that overflows: `ub`, `cbuf` (L1) or `cc` (L0C)
    required_bytes: int | None = None
    available_bytes: int | None = None
    used_bytes: dict[str, int] = field(default_factory=dict)  # of a fit; not known on the 950
    dropped: list[str] = field(default_factory=list)  # what the compiler gave up to make it fit
    message: str = ""


def check_triton(
    kernel: Any,
    signature: Mapping[str, str],
    constants: Mapping[str, Any],
    soc: str | Chip,
    *,
    timeout: float = TIMEOUT_SECONDS,
    **options: Any,
) -> Verdict:
    """The compiler's verdict on one config: `fits`, `overflow` or `error`.

    `signature` has the type of each run-time argument, such as `*fp16` or `i32`, and `constants`
    the value of each constexpr. `options` are triton-ascend's, such as `multibuffer`.
    """
    compiler = require_compiler()
    if not isinstance(timeout, int | float) or not 0 < timeout <= 86_400:
        raise InputError(f"{timeout!r} is not allowed", "give seconds, up to a day", "timeout")
    chip = find_chip(soc) if isinstance(soc, str) else soc
    request = _request(kernel, signature, constants, chip, options)
    name = digest(canonical_json(request))
    with Database() as database:
        with suppress(StoreError, TypeError):  # a damaged row is worked out again
            if stored := read_verdict(database, name, compiler):
                return Verdict(**stored)
        verdict = _compile(request, compiler, timeout)
        # The compiler's internal errors come and go from run to run.
        if verdict.verdict != "error" and not database.read_only:
            try:
                with database.writing(SHORT_WAIT_SECONDS) as connection:
                    save_verdict(connection, name, compiler, asdict(verdict))
            except StoreError as error:
                log.warning("the compiler's verdict is not stored: %s", error)
    return verdict


def require_compiler() -> str:
    if (compiler := compiler_version()) is None:
        problem = "checking a Triton kernel needs the vendor's compiler"
        raise TilefwkError(f"{problem}; run `{_INSTALL}`, in place of upstream Triton")
    return compiler


def compiler_version() -> str | None:
    """None unless the compiler is installed, and `triton` is the vendor's."""
    try:
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)
        import triton.backends.ascend  # noqa: F401

        return versions
    except ImportError:
        return None


def _request(
    kernel: Any,
    signature: Mapping[str, str],
    constants: Mapping[str, Any],
    chip: Chip,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    from triton.backends.ascend.compiler import NPUOptions

    if (function := python_function(kernel)) is None:
        raise InputError(f"this is a {type(kernel).__name__}", "give a @triton.jit one", "kernel")
    names = [each.arg for each in syntax_tree(kernel).args.args]
    for place, given, known in (
        ("signature", signature, names),
        ("constants", constants, names),
        ("options", options, NPUOptions.__dataclass_fields__),
    ):
        if not isinstance(given, Mapping):
            raise InputError(f"this is a {type(given).__name__}", "give a dict by name", place)
        for name in given.keys() - set(known):
            raise InputError(f"unknown name {name!r}", suggest(str(name), known), place)
    defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    types = {name: each for name, each in signature.items() if each != "constexpr"}
    values = {name: each for name, each in defaults.items() if name not in types} | dict(constants)
    if missing := [name for name in names if name not in types | values]:
        fix = "give each a type in `signature` or a value in `constants`"
        raise InputError(f"{function.__name__} also takes {', '.join(missing)}", fix)
    sources = Sources()
    sources.expression(kernel)
    expressions = {name: sources.expression(values[name]) for name in names if name in values}
    return {
        "functions": sources.to_json(),
        "signature": {name: types[name] for name in names if name in types},
        "constants": expressions,
        "soc": chip.name,
        "options": {"compile_on_910_95": chip.npu_arch == ARCH_950} | dict(options),
    }


def _compile(request: dict[str, Any], compiler: str, timeout: float) -> Verdict:
    program = metadata.distribution(_PACKAGES[0]).locate_file("ascendnpuir/bin/bishengir-compile")
    variables = {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(_absolute, sys.path))}
    # Its search for the next stage stays fruitless, so verdicts are the same beside CANN.
    variables["PATH"] = str(Path(str(program)).parent)
    with tempfile.TemporaryDirectory(prefix="tilefwk-check-") as folder:
        Path(folder, "request.json").write_text(json.dumps(request))
        with subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.lowering", folder, str(program)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ | variables | {"TMPDIR": folder},
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=timeout)[1].decode(errors="replace")
            except subprocess.TimeoutExpired:
                return Verdict("error", compiler, message=f"timed out after {timeout:g} s")
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if not process.returncode or any(sign in output for sign in _PLANNED):
            dropped = list(dict.fromkeys(re.findall(r"automatically set (\S+) to false", output)))
            return Verdict("fits", compiler, used_bytes=_used_bytes(Path(folder)), dropped=dropped)
    overflow = last_overflow(output) if process.returncode > 0 else None
    if overflow:
        return Verdict("overflow", compiler, *overflow, message=str(overflow))
    return Verdict(
        "error", compiler, message=first_error(output) or f"exit code {process.returncode}"
    )


def _absolute(path: str) -> str:
    return str(Path(path).absolute())


def _used_bytes(folder: Path) -> dict[str, int]:
    """The highest address in each buffer. The planner gives extents in bits, offsets in bytes."""
    used: dict[str, int] = {}
    for file in sorted(folder.glob("memory_info_*.json")):
        for record in json.loads(file.read_text())["Record"]:
            for each in record["memory_info_array"]:
                end = max(each["offset"]) + -(-each["extent"] // 8)
                used[record["scope"]] = max(used.get(record["scope"], 0), end)
    return used
