"""From an op and its target to the function key, and back. No other place builds a key."""

from functools import lru_cache
from typing import Any

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.autofuse.settings import checked
from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED, SIMULATED, FunctionKey, canonical_json, digest
from tilefwk.hardware import Chip
from tilefwk.hardware.chip import stored_chip
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import kind_named, parse_op
from tilefwk.kinds.target import Target
from tilefwk.sim.constants import Calibration


def function_key(op: Op, target: Target) -> FunctionKey:
    """The key of this op's simulated entry; for a kind without a model, of its measured one."""
    chip, settings = _chip_json(target.chip), canonical_json(op.hashed_settings(target.config))
    identity = op.identity()
    problem = _problem_json(chip, identity, settings)
    family = chip + canonical_json(op.family(identity)) + settings
    if op.has_model:
        return FunctionKey(problem, simulated_timer(op.kind, target), digest(family))
    timer = _measured_timer(target)  # in the family too: no model vets another toolchain's tiling
    return FunctionKey(problem, timer, digest(family + timer))


def measured_key(key: FunctionKey, target: Target) -> FunctionKey:
    """For a measured entry, the toolchain tag takes the place of the model and its calibration."""
    return FunctionKey(key.problem, _measured_timer(target), key.family_hash)


def measurements_hash(op: Op, target: Target) -> str:
    """What device runs are kept under: the measured entry's hash, less a custom op's space."""
    chip, settings = _chip_json(target.chip), canonical_json(op.hashed_settings(target.config))
    problem = _problem_json(chip, op.measured_identity(), settings)
    return FunctionKey(problem, _measured_timer(target), family_hash="").hash


def baseline_key(op: Op, target: Target) -> str:
    return digest(canonical_json(op.baseline_settings(target.config)))


def simulated_timer(kind: str, target: Target) -> str:
    """The fingerprint of the formulas and constants that time this kind, or its children."""
    calibration = target.calibration
    values = canonical_json(calibration.values) if calibration else ""
    memo_key = (kind, target.chip.npu_arch, values)
    if memo_key not in _timers:
        kinds = map(kind_named, kind_named(kind).child_kinds or [kind])
        modelled = (each for each in kinds if each.record.has_model)
        models = [(each.model.version, each.constants(target)) for each in modelled]
        _timers[memo_key] = f"{SIMULATED}:{digest(canonical_json(models))}"
    return _timers[memo_key]


def problem_of(entry: Entry, calibration: Calibration | None = None) -> tuple[Op, Target]:
    """The op and target that an entry was tuned for, under this calibration."""
    toolchain = entry.key.timer.partition(":")[2] if entry.key.timing == MEASURED else ""
    try:
        fields = entry.key.fields()
        chip = stored_chip(fields["chip"])
        settings: dict[str, Any] = {key: checked(key, each) for key, each in entry.config.items()}
        config = AutoFuseConfig(**settings)
        op = parse_op(fields["op"] | {"name": entry.name})
    except (InputError, ValueError, KeyError, TypeError) as error:
        raise DamagedEntryError(f"the stored problem cannot be read ({error})") from error
    return op, Target(chip, config, calibration, toolchain)


def _problem_json(chip: str, op: dict[str, Any], settings: str) -> str:
    return f'{{"chip":{chip},"op":{canonical_json(op)},"settings":{settings}}}'


def _measured_timer(target: Target) -> str:
    return f"{MEASURED}:{target.toolchain}"


_timers: dict[tuple[str, int, str], str] = {}


@lru_cache(maxsize=64)
def _chip_json(chip: Chip) -> str:
    return canonical_json(vars(chip))
