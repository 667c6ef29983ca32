"""The options of a search, which `tune` and `schedule add` share."""

from typing import Annotated

import typer

from tilefwk.search.sampler_choice import NAMES

Trials = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Optuna trials a kernel. 0 turns Optuna off, and refinement unless --refine.",
    ),
]
Sampler = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help=f"The Optuna sampler: {', '.join(NAMES)}. The first is ours."
    ),
]
Refine = Annotated[
    bool | None,
    typer.Option("--refine/--no-refine", help="Local refinement; on unless --trials is 0."),
]
