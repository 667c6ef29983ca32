"""One life of the user's server: their own script, run so that only we can reach it."""

import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from itertools import takewhile
from pathlib import Path

import psutil

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_SCRIPT_BYTES
from tilefwk.tuning.device.runner import RunFailedError
from tilefwk.workload.server.command import ServeCommand, read_command
from tilefwk.workload.server.record import Changes
from tilefwk.workload.server.rewriting import script_with
from tilefwk.workload.server.settings import Resolved
from tilefwk.workload.server.shell import Word, launches_of, wrapping_line
from tilefwk.workload.text import text_file

LOOPBACK = "127.0.0.1"
ADDRESS_FLAGS = ("api-key", "uds", "root-path", "ssl-keyfile", "ssl-certfile", "ssl-ca-certs")
"""The flags that a trial leaves out. Its own --host and --port come last, and so win."""

# This stands before the serve command, so the script cannot undo it. The plugin must not record our
# made-up requests as the server's traffic.
_LAUNCHER = """\
export VLLM_API_KEY="${{TILEFWK_SERVER_KEY:?was removed from the environment}}"
export VLLM_HOST_IP={host} VLLM_NO_USAGE_STATS=1 PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{folder}
unset VLLM_SERVER_DEV_MODE VLLM_ALLOW_RUNTIME_LORA_UPDATING TILEFWK_RECORD
case "$TILEFWK_ORDER" in *[Aa][Uu][Tt][Oo]*) unset TILEFWK_ORDER;; esac
echo $$ >{folder}/pid
exec "$@" --host {host} --port {port} --middleware tilefwk_guard.RequireKey >>{log} 2>&1
"""
_ELSEWHERE = ("ssh", "srun", "mpirun", "kubectl", "sudo", "su", "systemd-run", "tmux", "screen")
_KILLS = re.compile(
    r"(?m)^[^#\n]*?\b(pkill|killall|fuser|xargs\b.*\bkill|kill\b.*(\$\(|`)(?!jobs)"
    r"|(systemctl|docker) +(stop|restart|kill|rm))"
)
_QUIET = ("set", "shift", "ulimit", "exit", "true", ":", "trap", "sleep", "hash", "mkdir")
_REMOVERS = ("rm", "mv", "unlink", "truncate", "shred")  # as of the real server's log or pid file
_KILLERS = ("kill", "pkill", "killall")
# What follows the serve command belongs to the real server: its log, its pid file, a call to a load
# balancer, a restart. So the shell ends there, and `:` takes the redirections and the `&`.
_END = "; exit; :"
_MEMORY = re.compile(r"(?i)out of memory|OutOfMemory|KV cache is needed|No available memory")
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .*|\berror: .*")
_ECHOES = re.compile(r"See (root cause|stack trace)|EngineDeadError|CancelledError")
_LOG_TAIL_BYTES = 2**20
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Address:
    port: int
    key: str

    def connect(self, seconds: float | None) -> HTTPConnection:
        return HTTPConnection(LOOPBACK, self.port, timeout=seconds)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}

    def get(self, path: str) -> bytes | None:
        """Returns the body of a successful reply, or None."""
        with suppress(OSError, HTTPException), closing(self.connect(10)) as connection:
            connection.request("GET", path, headers=self.headers)
            reply = connection.getresponse()
            return reply.read() if reply.status == 200 else None
        return None


def require_launchable(now: Resolved) -> None:
    """Raises InputError for a script whose server we could not confine, or not stop."""
    command, server = now.command, now.server
    line = f"line {command.launch.words[0].line}"

    def refuse(problem: str, fix: str, place: str = line) -> InputError:
        return InputError(problem, fix, place, str(command.path))

    if command.in_container:
        fix = "install tilefwk-runtime in it, and run tune-server there on the bare serve command"
        raise refuse("the script starts a container", fix)
    for word in command.launch.words[: command.program]:
        if Path(word.text).name in _ELSEWHERE:
            fix = "remove it, and run tune-server on the server's machine as the server's user"
            raise refuse(f"a server under {word.text} could not be stopped for sure", fix)
    ranks = server.data_parallel
    if (
        (command.integer("nnodes") or 1) > 1
        or command.all_of("headless")
        or (command.word("data-parallel-size-local") or str(ranks)) != str(ranks)
        or command.all_of("data-parallel-rank")
        or "ray" in map(command.word, ("distributed-executor-backend", "data-parallel-backend"))
        or server.kv_role
    ):
        fix = "tune a script for one node's share without Ray, and copy its settings to all"
        raise refuse("the script starts a part of a server of several nodes", fix)
    if command.others:
        raise refuse("the script starts several servers", "tune a copy that starts one")
    if command.all_of("grpc"):
        raise refuse("the traffic is replayed over HTTP", "tune a copy without --grpc")
    found = _KILLS.search(command.text)
    killers = (w[0].line for w in _steps_before(command) if _kills(w, command.launch.folder))
    if number := command.text.count("\n", 0, found.end()) + 1 if found else next(killers, 0):
        problem = "the script ends other processes, and would do so at every start"
        raise refuse(problem, "tune a copy without that line", f"line {number}")
    for word, *_ in _steps_before(command):
        if Path(word.text).name in _REMOVERS:
            problem = "the script removes or moves files, and would do so at every start"
            raise refuse(problem, "tune a copy without that line", f"line {word.line}")
    if wrapped := wrapping_line(command.text, command.launch.words[command.program]):
        problem = "at every start this would replace the server's log, or run the lines after it"
        fix = "tune a copy that has its `>`, `|` and `&` only on the serve command itself"
        raise refuse(problem, fix, f"line {wrapped}")
    _script_text(command, {}, "launcher")


def other_steps(command: ServeCommand) -> list[str]:
    """Returns the programs that the script runs before its server, each with its line."""
    first = (words[0] for words in _steps_before(command))
    loud = (word for word in first if word.text not in _QUIET)
    return list(dict.fromkeys(f"{word.text[:40]} (line {word.line})" for word in loud))


def _steps_before(command: ServeCommand) -> Iterator[Sequence[Word]]:
    steps: list[Sequence[Word]] = []

    def is_server(words: Sequence[Word]) -> bool:
        steps.append(words)
        return words == command.launch.words

    launches_of(command.text, command.path, os.environ, is_server)
    return takewhile(lambda words: words != command.launch.words, steps)


def _kills(words: Sequence[Word], folder: Path) -> bool:
    """Tells whether a command ends processes, by itself or in the shell script that it runs."""
    texts = [word.text for word in words]
    if any(Path(each).name in _KILLERS for each in texts[:2]):
        return "-0" not in texts  # which only asks whether one is alive
    for name in (each for each in texts[:2] if each.endswith(".sh")):
        with suppress(InputError, ValueError):
            (file := text_file(folder / name)).require_at_most(MAX_SCRIPT_BYTES)
            if re.search(rf"(?m)^[^#\n]*\b({'|'.join(_KILLERS)})\b", file.read()):
                return True
    return False


@contextmanager
def launched(
    command: ServeCommand,
    changes: Changes,
    log: Path,
    seconds: float,
    locks: Sequence[int],
    on_poll: Callable[[], None],
) -> Iterator[tuple[Address, Callable[[], None]]]:
    """Gives a server that is ready, and a function that raises RunFailedError once it is gone.

    Leaving ends every process of the script. A RunFailedError gets its cause from the log.
    """
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        address = Address(probe.getsockname()[1], secrets.token_urlsafe(32))
    with tempfile.TemporaryDirectory(prefix="tilefwk-server-") as folder:
        keeper = _start(command, changes, address, Path(folder), log, locks)

        def require_alive() -> None:
            on_poll()
            if keeper.poll() is not None or _has_ended(Path(folder, "pid")):
                raise RunFailedError("died" if is_ready else "failed to start")

        try:
            is_ready, deadline = False, time.monotonic() + seconds
            while not (is_ready := address.get("/health") is not None):
                require_alive()
                if time.monotonic() > deadline:
                    raise RunFailedError(f"was not ready after the {seconds:g} s of --timeout")
                time.sleep(_POLL_SECONDS)
            yield address, require_alive
        except RunFailedError as failure:
            raise RunFailedError(_with_cause(str(failure), log)) from None
        finally:
            keeper.communicate()  # closes its input, and waits


def _start(
    command: ServeCommand,
    changes: Changes,
    address: Address,
    folder: Path,
    log: Path,
    locks: Sequence[int],
) -> "subprocess.Popen[bytes]":
    launcher, script = folder / "launcher.sh", folder / "script.sh"
    paths = {"folder": shlex.quote(str(folder)), "log": shlex.quote(str(log))}
    launcher.write_text(_LAUNCHER.format(host=LOOPBACK, port=address.port, **paths))
    script.write_bytes(_script_text(command, changes, str(launcher)).encode())
    shutil.copy(Path(__file__).with_name("guard.py"), folder / "tilefwk_guard.py")
    # The copy is sourced, so that $0 is still the user's script.
    shell = ["bash", "-c", f". {shlex.quote(str(script))}", str(command.path.absolute())]
    keeper = [sys.executable, str(Path(__file__).with_name("keeper.py")), str(folder)]
    model = command.word("model") or ""
    is_from_here = Path(model).exists() and not (command.launch.folder / model).exists()
    log.unlink(missing_ok=True)
    log.touch(0o600)
    with log.open("ab") as output:
        return subprocess.Popen(
            [*keeper, *shell],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=None if is_from_here else command.path.parent,
            env=os.environ | {"TILEFWK_SERVER_KEY": address.key},
            pass_fds=locks,
            start_new_session=True,
        )


def _script_text(command: ServeCommand, changes: Changes, launcher: str) -> str:
    removed = {name: None for name in ADDRESS_FLAGS if command.all_of(name)}
    changed = read_command(command.path, script_with(command, {**changes, **removed}))
    word = changed.launch.words[changed.program]
    if not word.span or changed.launch.end is None:
        fix = "write `vllm serve` out in the script itself, outside `bash -c` and `eval`"
        problem = "the serve command cannot be started with other settings"
        raise InputError(problem, fix, f"line {word.line}", str(command.path))
    source, at, end = changed.text.encode(), word.span[0], changed.launch.end
    before, serve, after = (each.decode() for each in (source[:at], source[at:end], source[end:]))
    text = f"{before}sh {shlex.quote(launcher)} {serve}{_END}{after}"
    return re.sub(r"(?<=[${])BASH_SOURCE(\[0\])?", "0", text)


def _has_ended(pid_file: Path) -> bool:
    """Tells whether the serve command has exited, which a script may outlast."""
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except (OSError, ValueError):  # it has not begun
        return False


def _with_cause(failure: str, log: Path) -> str:
    """Adds the log's last error of its own. vLLM's front end only points at the engine's."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines()
    errors = [found[0] for line in lines if (found := _ERROR.search(line))]
    memory = [each for each in (*lines, *errors) if _MEMORY.search(each)]
    causes = memory or [each for each in errors if not _ECHOES.search(each)] or errors
    if not causes and failure == "failed to start":
        causes = lines
    failure += ", out of memory" * bool(memory)
    return f"{failure}: {causes[-1].strip()[:300]}" if causes else failure
