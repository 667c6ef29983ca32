"""Whether a kernel fits a chip's buffers, by the vendor's compiler. It needs no NPU and no CANN."""

import inspect
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from tilefwk.base.errors import InputError, StoreError, TilefwkError, suggest
from tilefwk.base.hardware import Chip, find_chip
from tilefwk.base.hardware.chip import ARCH_950
from tilefwk.base.processes import run_process
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.failures import first_error, last_overflow
from tilefwk.integrations.triton.lowering import FLAGS_FILE, REQUEST_FILE
from tilefwk.integrations.triton.source import Sources, default_values, python_function
from tilefwk.storage.database import SHORT_WAIT_SECONDS, Database
from tilefwk.storage.verdicts import read_verdict, save_verdict

TIMEOUT_SECONDS = 60.0  # the slowest real kernel that is known, an unrolled one, takes 14
MOST_PROGRAMS = 65_535  # of a launch, unless the compiler loops over them on each core
_FORK, _COMPILER_PACKAGE = "triton-ascend", "ascendnpu-ir"
# Without CANN the step after memory planning fails, and that is how a fit shows.
_PLANNED = ("External hivmc run fails", "Cannot find hivmc-a5", "failed to execute bisheng")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompilerVerdict:
    verdict: Literal["fits", "overflow", "error"]
    compiler: str  # the packages and their versions
    buffer: str | None = None  # that overflows: `ub`, `cbuf` (L1) or `cc` (L0C)
    required_bytes: int | None = None
    available_bytes: int | None = None
    used_bytes: dict[str, int] = field(default_factory=dict)  # of a fit; not known on the 950
    dropped: list[str] = field(default_factory=list)  # what the compiler gave up to make it fit
    message: str = ""
    most_programs: int | None = None  # that a launch of a fit may have; None for any number

    @property
    def passes(self) -> bool:
        """A fit that gave up its double buffers does not pass, since CANN has refused such."""
        return self.verdict == "fits" and "enable-auto-multi-buffer" not in self.dropped


def check_triton(
    kernel: Any,
    signature: Mapping[str, str],
    constants: Mapping[str, Any],
    soc: str | Chip,
    *,
    timeout: float = TIMEOUT_SECONDS,
    **options: Any,
) -> CompilerVerdict:
    """Returns the compiler's verdict on one config: `fits`, `overflow` or `error`.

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
                return CompilerVerdict(**stored)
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
        # The second names no Triton, so that a server keeps the one that it has.
        fix = f"run `pip install {_FORK}`, in place of upstream Triton"
        fix = f"run `pip install {_COMPILER_PACKAGE}==1.2.0`" if fork_version() else fix
        raise TilefwkError(f"checking a Triton kernel needs the vendor's compiler; {fix}")
    return compiler


def compiler_version() -> str | None:
    """Returns None unless `triton` is the vendor's, and there is a compiler for it."""
    found = _installed_compiler()
    return found and found[0]


@cache
def _installed_compiler() -> tuple[str, Path] | None:
    """Returns the packages and the program: the one that Triton ships, else ascendnpu-ir's."""
    if not fork_version():
        return None
    from triton.backends.ascend import utils

    packages = f"{_FORK} {fork_version()}"
    if (program := Path(utils.__file__).parent / "bishengir/bin/bishengir-compile").exists():
        return packages, program
    with suppress(metadata.PackageNotFoundError):
        package = metadata.distribution(_COMPILER_PACKAGE)
        program = Path(str(package.locate_file("ascendnpuir/bin/bishengir-compile")))
        return f"{_COMPILER_PACKAGE} {package.version}, {packages}", program
    return None


@cache
def fork_version() -> str:
    """Returns triton-ascend's own version, or an empty text under upstream Triton."""
    try:
        import triton.backends.ascend  # noqa: F401

        return metadata.version(_FORK)
    except ImportError:
        return ""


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
    names = list(inspect.signature(function).parameters)
    for place, given, known in (
        ("signature", signature, names),
        ("constants", constants, names),
        ("options", options, NPUOptions.__dataclass_fields__),
    ):
        if not isinstance(given, Mapping):
            raise InputError(f"this is a {type(given).__name__}", "give a dict by name", place)
        for name in given.keys() - set(known):
            raise InputError(f"unknown name {name!r}", suggest(str(name), known), place)
    defaults = default_values(kernel)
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
        "cores": [chip.cube_cores, chip.vector_cores],
        "options": {"compile_on_910_95": chip.npu_arch == ARCH_950} | dict(options),
        # The process inherits it. It is here so that a stored verdict is that of this setting.
        "all_blocks_parallel": os.environ.get("TRITON_ALL_BLOCKS_PARALLEL"),
    }


def _compile(request: dict[str, Any], compiler: str, timeout: float) -> CompilerVerdict:
    _, program = _installed_compiler() or ("", Path())
    variables = {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(_absolute, sys.path))}
    # Its search for the next stage stays fruitless, so verdicts are the same beside CANN.
    variables["PATH"] = str(program.parent)
    with tempfile.TemporaryDirectory(prefix="tilefwk-check-") as folder:
        Path(folder, REQUEST_FILE).write_text(json.dumps(request))
        words = [sys.executable, "-m", f"{__package__}.lowering", str(program)]
        ended = run_process(words, timeout, variables=variables | {"TMPDIR": folder}, folder=folder)
        if ended.code is None:
            return CompilerVerdict("error", compiler, message=ended.failure)
        if not ended.code or any(sign in ended.errors for sign in _PLANNED):
            dropped = re.findall(r"automatically set (\S+) to false", ended.errors)
            has_loop = "--enable-auto-blockify-loop" in Path(folder, FLAGS_FILE).read_text()
            return CompilerVerdict(
                "fits",
                compiler,
                used_bytes=_used_bytes(Path(folder)),
                dropped=list(dict.fromkeys(dropped)),
                most_programs=None if has_loop else MOST_PROGRAMS,
            )
    if ended.code > 0 and (overflow := last_overflow(ended.errors)):
        return CompilerVerdict("overflow", compiler, *overflow, message=str(overflow))
    return CompilerVerdict("error", compiler, message=first_error(ended.errors) or ended.failure)


def _absolute(path: str) -> str:
    return str(Path(path).absolute())


def _used_bytes(folder: Path) -> dict[str, int]:
    """Returns the highest address in each buffer. Extents are in bits, and offsets in bytes."""
    used: dict[str, int] = {}
    for file in sorted(folder.glob("memory_info_*.json")):
        for record in json.loads(file.read_text())["Record"]:
            for each in record["memory_info_array"]:
                end = max(each["offset"]) + -(-each["extent"] // 8)
                used[record["scope"]] = max(used.get(record["scope"], 0), end)
    return used
