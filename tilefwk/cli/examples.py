"""`examples`, which copies the manual's example files out of the package."""

from pathlib import Path
from typing import Annotated

import typer

from tilefwk.base.errors import InputError
from tilefwk.base.files import write_output

EXAMPLES = Path(__file__).parents[1] / "examples"


def examples(
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Where to put them.")] = Path(
        "examples"
    ),
) -> None:
    """Copy the files that the manual's commands use into ./examples. It overwrites nothing.

    Example: tilefwk examples
    """
    shipped = [p for p in EXAMPLES.rglob("*") if p.is_file() and "__pycache__" not in p.parts]
    copies = {path: folder / path.relative_to(EXAMPLES) for path in shipped}
    missing = {path: copy for path, copy in copies.items() if not copy.exists()}
    try:
        for path, copy in missing.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_output(copy, data := path.read_bytes())
            if data.startswith(b"#!"):
                copy.chmod(0o755)
    except OSError as error:
        problem = f"cannot write here ({error.strerror})"
        raise InputError(problem, "choose another folder", file=str(folder)) from None
    kept = len(copies) - len(missing)
    print(f"Files written to {folder}: {len(missing)}." + f" Already there: {kept}." * bool(kept))
