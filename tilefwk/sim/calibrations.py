"""Named calibrations. They are files in the home folder, since `estimate` opens no database."""

import json
import math
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from tilefwk.base.errors import InputError, suggest
from tilefwk.base.files import replacing
from tilefwk.base.home import home_folder, home_write_errors
from tilefwk.sim.constants import Calibration

_FORMAT_VERSION = 1


def calibration_file(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        fix = "use up to 64 letters, digits, dots, dashes and underscores"
        raise InputError(f"{name[:70]!r} cannot name a calibration", fix)
    return home_folder() / "calibrations" / f"{name}.json"


def save_calibration(calibration: Calibration) -> Path:
    path = calibration_file(calibration.name)
    with home_write_errors():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            fields = {"format": _FORMAT_VERSION, **asdict(calibration)}
            file.write(json.dumps(fields, indent=1).encode())
    return path


def saved_calibration_names() -> list[str]:
    return sorted(each.stem for each in (home_folder() / "calibrations").glob("*.json"))


def saved_calibrations() -> list[Calibration]:
    """Those that can be read."""
    found = []
    for name in saved_calibration_names():
        with suppress(InputError):
            found.append(load_calibration(name))
    return found


def load_calibration(name: str) -> Calibration:
    path = calibration_file(name)
    if not path.is_file():
        saved = saved_calibration_names()
        fix = suggest(name, saved) if saved else "make one with `tilefwk calibrate`"
        raise InputError(f"no calibration is named {name!r}", fix)
    try:
        fields = json.loads(path.read_bytes())
        values = {
            kind: {constant: float(value) for constant, value in constants.items()}
            for kind, constants in fields["values"].items()
        }
        in_range = all(0 < value < math.inf for each in values.values() for value in each.values())
        if fields["format"] == _FORMAT_VERSION and in_range:
            return Calibration(name, int(fields["npu_arch"]), values)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError("not a valid calibration", "run `tilefwk calibrate` again", file=str(path))
