"""The routes by which a result reaches a running program. Every view describes them from here."""

from dataclasses import dataclass

LAYOUT_BLANK = "WORDS"  # in a printed command, for the user to fill in


@dataclass(frozen=True)
class Route:
    name: str
    is_stock: bool  # it needs no build of any kind
    action: str  # as the heading of an advice
    how: str
    export: tuple[str, str, str] | None = None  # its format; the output of all kernels, and of one
    export_flags: tuple[str, ...] = ()
    command: str | None = None  # for a route that needs no export
    runs_in_torch: bool = False  # so `tune --on-device` can measure it


_ROUTES = (
    Route("settings", True, "Correct the serve command", "change the flags of `vllm serve`"),
    Route(
        "order",
        True,
        "Reorder the requests of each attention batch",
        "reorder the batch's requests, as TILEFWK_ORDER=auto does in vLLM; "
        "a kernel's gain is of the attention call, not of the step",
        command="TILEFWK_ORDER=auto vllm serve MODEL",
        runs_in_torch=True,
    ),
    Route(
        "bank",
        True,
        "Give the stock MatMulV3 a knowledge bank, through TUNE_BANK_PATH",
        "write it with `export --format bank -o FOLDER`, and set TUNE_BANK_PATH",
        ("bank", "bank", "bank"),
        runs_in_torch=True,
    ),
    Route(
        "autotune",
        True,
        "Serve the tuned Triton configs with @tilefwk.autotune",
        "nothing more; `@tilefwk.autotune` serves it to every process on this store",
    ),
    Route(
        "flags",
        False,
        "Give AutoFuse's kernels their tuned tilings",
        "install each kernel's file from `export --format autofuse`, or run AutoFuse's PGO",
        ("autofuse", "autofuse", "graph_config.txt"),
        ("--layout", LAYOUT_BLANK),
    ),
    Route(
        "own-kernel",
        False,
        "Set the tuned tilings in kernels of your own",
        "set the tiling in a kernel of your own (Ascend C, PyPTO, Triton)",
        ("header", "tilings.h", "tilings.h"),
    ),
    Route(
        "rebuild",
        False,
        "Rebuild the stock operators with the tuned tilings",
        "patch the stock operator's host tiling and rebuild it",
        ("header", "tilings.h", "tilings.h"),
    ),
)
ROUTES = {route.name: route for route in _ROUTES}
STOCK_ROUTES = tuple(route.name for route in _ROUTES if route.is_stock)
