"""The options of `tune-server`, declared once for the command, Python and schedules."""

from typing import Annotated, Any, TypedDict

from tilefwk.base.keywords import Help

USUAL_STARTS = 16


class ServerOptions(TypedDict, total=False):
    """`vary` is a list of texts such as `max-num-seqs=16,32`."""

    traffic: Annotated[Any, Help("The requests to replay: a log of them, or server:NAME.", "FILE")]
    clients: Annotated[int | None, Help("Requests in flight at once.", "N")]
    requests: Annotated[int | None, Help("Requests in one replay (4 a client, or 64).", "N")]
    vary: Annotated[
        list[str] | None,
        Help("A flag, flag.key or VARIABLE to try, in place of the default space.", "FLAG=A,B"),
    ]
    max_tpot: Annotated[float | None, Help("A limit on the mean time between tokens.", "MS")]
    max_ttft: Annotated[float | None, Help("A limit on the mean time to a first token.", "MS")]
    starts: Annotated[int | None, Help(f"The most starts of the server ({USUAL_STARTS}).", "N")]
    timeout: Annotated[float | None, Help("The longest that one start takes (1800).", "SECONDS")]
    retry_failed: Annotated[bool, Help("Start again the settings that failed before.")]
    release: Annotated[
        str | float | None, Help("The vllm-ascend; else the installed one, else 0.23.", "VERSION")
    ]
    model: Annotated[Any, Help("Holds the config.json of the script's model.", "FOLDER")]
