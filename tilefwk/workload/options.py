"""What a reader needs beside its input, declared once for commands, Python and schedules."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from tilefwk.base.keywords import Help

RECORDING_PREFIX = "server:"


class InputOptions(TypedDict, total=False):
    """`kv_lens` is for a profile, and the rest for a serve script or a server's recording."""

    kv_lens: Annotated[
        list[int] | str | int | None,
        Help("KV lengths for a profile's paged attention rows.", "N[,N...]"),
    ]
    release: Annotated[
        str | float | None,
        Help("A script's vllm-ascend; else the installed one, else 0.23.", "VERSION"),
    ]
    model: Annotated[Any, Help("Holds the config.json of a script's model.", "FOLDER")]
    traffic: Annotated[Any, Help("A script's requests: a log of them, or server:NAME.", "FILE")]
    clients: Annotated[int | None, Help("Requests in flight at once, for a script.", "N")]


def is_recording(given: object) -> bool:
    """Say whether an input names a recorded server, as `server:NAME` does."""
    return str(given).startswith(RECORDING_PREFIX)


def input_from_anywhere(path: str | os.PathLike[str]) -> str:
    """Return the text that names this input in any folder."""
    return str(path) if is_recording(path) else os.path.abspath(path)  # noqa: PTH100 (links stay)


def from_anywhere(options: Mapping[str, Any]) -> dict[str, str]:
    """Return the options as a command's texts, which mean the same in any folder."""
    texts = {}
    for name, value in options.items():
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        is_path = name in ("model", "traffic") and os.path.lexists(text)
        texts[name] = input_from_anywhere(text) if is_path else text
    return texts
