"""The entry point: the list of commands, and how a failure becomes one line and an exit code."""

import errno
import gc
import io
import logging
import os
import signal
import sys
from importlib import import_module
from types import ModuleType
from typing import Annotated, Any, NoReturn

import typer

from tilefwk.base.errors import TilefwkError
from tilefwk.base.files import protect_inputs

# command: (module of this package, its function or its own Typer group)
COMMANDS = {
    "tune": ("tuning", "tune"),
    "tune-server": ("tune_server", "tune_server"),
    "replay": ("serving", "replay"),
    "estimate": ("serving", "estimate"),
    "explain": ("explain", "explain"),
    "compare": ("compare", "compare"),
    "report": ("report", "report"),
    "export": ("export", "export"),
    "prove-bank": ("prove", "prove_bank"),
    "import": ("inputs", "import_workload"),
    "check-triton": ("triton", "check_triton"),
    "calibrate": ("calibrate", "calibrate"),
    "cache": ("cache", "app"),
    "serve": ("service", "serve"),
    "schedule": ("schedule", "app"),
    "dashboard": ("dashboard", "dashboard"),
    "studies": ("dashboard", "studies"),
    "runs": ("runs", "runs"),
    "flags": ("inputs", "flags"),
    "split": ("inputs", "split"),
    "examples": ("examples", "examples"),
    "demo": ("tuning", "demo"),
}
_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 300_000  # more than start-up makes; Python's default is 700
# These leave few cycles behind, and a collection would take a tenth of their time.
_BRIEF_COMMANDS = ("estimate", "replay", "explain", "report", "export", "compare", "cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import distributions

        found = [*distributions(name="tilefwk"), *distributions(name="tilefwk-runtime")]
        print(f"tilefwk {found[0].version}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Find fast tilings for Ascend NPU kernels without an NPU, and remember them.

    Add --debug to any command for tiling words, the splitter's input and result, and tracebacks.

    Example: tilefwk tune kernel_details.csv --soc 910B4
    """


def build_app(only: str | None = None) -> typer.Typer:
    """Build the command line. With `only`, no other command's module is imported."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in [only] if only in COMMANDS else COMMANDS:
        module, attribute = COMMANDS[name]
        command = getattr(import_module(f"tilefwk.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


class _StandardError(logging.Handler):
    """Looks the stream up each time, since a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        from tilefwk.report.text import printable

        for line in record.getMessage().splitlines():
            print(f"{record.levelname.lower()}: {printable(line)}", file=sys.stderr)


class _Output(io.FileIO):
    """Drops what nobody reads any more, as after `| head`. The command keeps its own exit code."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _forgiving(stream: Any) -> Any:
    """Reopen a standard stream so that neither a closed pipe nor a rare letter fails a command."""
    if stream is None or stream not in (sys.__stdout__, sys.__stderr__):
        return stream
    output = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
    is_prompt = stream.line_buffering or stream.write_through
    return io.TextIOWrapper(output, stream.encoding, "backslashreplace", line_buffering=is_prompt)


def main() -> None:
    protect_inputs()
    arguments = [each for each in sys.argv[1:] if each != "--debug"]
    is_brief = bool(arguments) and arguments[0] in _BRIEF_COMMANDS
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS * (5 if is_brief else 1))
    debug = len(arguments) < len(sys.argv) - 1
    log = logging.getLogger("tilefwk")
    log.addHandler(_StandardError())
    log.setLevel(logging.DEBUG if debug else logging.WARNING)
    log.propagate = False
    logging.getLogger("psycopg").setLevel(logging.ERROR)  # it warns of failures that we report
    # Our arrays are small: BLAS threads would only take cores from worker processes.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # bs4 decodes our files, and would first spend 30 ms on loading CSS selectors.
    sys.modules.setdefault("soupsieve", ModuleType("soupsieve"))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout, sys.stderr = _forgiving(sys.stdout), _forgiving(sys.stderr)
    try:
        _run(arguments)
    except KeyboardInterrupt:
        _exit_interrupted()
    except Exception as error:
        if debug:
            raise
        log.error("%s", _one_line(error))
        sys.exit(error.exit_code if isinstance(error, TilefwkError) else 1)
    finally:
        gc.freeze()  # spares the exit a last collection, which takes a tenth of a replay


def _run(arguments: list[str]) -> None:
    """Run the command, and raise Ctrl-C again, which Typer turns into a silent exit."""
    try:
        build_app(arguments[0] if arguments else None)(arguments, prog_name="tilefwk")
    except SystemExit as exit_request:
        if exit_request.code == _INTERRUPTED:
            raise KeyboardInterrupt from None
        raise
    finally:
        _flush_output()


def _flush_output() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # else Python tries again at exit
        raise


def _one_line(error: Exception) -> str:
    if isinstance(error, TilefwkError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"cannot write ({error.strerror}); free some space and run the command again"
    if isinstance(error, MemoryError):
        return "out of memory; split the input, or use fewer workers"
    return f"{error!r}; run it with --debug to see where"


def _exit_interrupted() -> NoReturn:
    """Exit without waiting for a thread that still searches. Children follow by themselves."""
    print("interrupted; all that had finished is kept", file=sys.stderr, flush=True)
    os._exit(_INTERRUPTED)
