"""AutoFuse's flags, as a file for a shell to source. It keeps the flags that are set already."""

import shlex
from collections.abc import Iterable

from tilefwk.autofuse import SETTINGS
from tilefwk.autofuse.settings import DFX_FLAGS, FLAGS, FUSION_SETTINGS
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import fusion_passes_of
from tilefwk.kinds.target import Target
from tilefwk.report.text import counted, printable, time_text
from tilefwk.serving.plans.gains import gain_of, is_tie
from tilefwk.serving.plans.results import FlagStudy

_FUNCTIONS = r"""# The options of $1 whose keys are not among $2, each followed by a semicolon.
tilefwk_others() {
  printf '%s\n' "$1" | tr ';' '\n' | sed -E -e '/^$/d' -e "/^(--)?($2)=/d" | tr '\n' ';'
}
# The words of the last option $1 in AUTOFUSE_FLAGS, one on each line.
tilefwk_words() {
  printf '%s\n' "${AUTOFUSE_FLAGS-}" | tr ';' '\n' | sed -n "s/^--$1=//p" | tail -n 1 | tr , '\n'
}
"""
_PASSES = r"""tilefwk_passes=$(
  {{ tilefwk_words autofuse_enable_pass; printf '%s\n' {words}; }} |
    sed '/^$/d' | sort -u | paste -sd, -
)
if tilefwk_words autofuse_disable_pass | grep -qxE '{pattern}'; then
  echo 'tilefwk: --autofuse_disable_pass turns off a pass that the result assumes ({words})' >&2
fi
"""


def flags_file(study: FlagStudy, ops: Iterable[Op], target: Target) -> str:
    with_stock = not study.autofuse_kernels
    passes = sorted({word for op in ops for word in fusion_passes_of(op, target, with_stock)})
    options = ["--enable_autofuse=true"] + [
        f"--{name}={value}"
        for name, value in target.changed_settings().items()
        if name in FUSION_SETTINGS and SETTINGS[name].variable == FLAGS
    ]
    script = _FUNCTIONS
    if passes:
        script += _PASSES.format(words=" ".join(passes), pattern="|".join(passes))
        options.append("--autofuse_enable_pass=")
    script += _export(FLAGS, ";".join(options)) + '"$tilefwk_passes"' * bool(passes) + "\n"
    script += _export(DFX_FLAGS, study.flags) + "\n"
    script += "unset -f tilefwk_others tilefwk_words\nunset tilefwk_passes\n"
    notes = _notes(study, target.chip.name, passes)
    return "".join(f"# {printable(note)}\n" for note in notes) + script


def _export(variable: str, options: str) -> str:
    keys = "|".join(each.removeprefix("--").partition("=")[0] for each in options.split(";"))
    others = f'"$(tilefwk_others "${{{variable}-}}" {shlex.quote(keys)})"'
    return f"export {variable}={others}{shlex.quote(options)}"


def _notes(study: FlagStudy, soc: str, passes: list[str]) -> list[str]:
    times = f"{time_text(study.default_us)} us before, {time_text(study.time_us)} us with them"
    notes = [
        f"AutoFuse flags for {soc}, written by tilefwk export. Source this before compiling.",
        "They switch AutoFuse on, and keep the other flags that you have set.",
        f"Over {counted(study.kernels, 'vector kernel')}, simulated: {times} "
        f"({gain_of(study.default_us, study.time_us):.2f}x).",
    ]
    if passes:
        notes.append(f"The result assumes --autofuse_enable_pass={','.join(passes)}.")
    if is_tie(study.default_us, study.time_us):
        notes.append("That is a tie: there is nothing worth applying.")
    if not study.autofuse_kernels:
        notes.append(
            "AutoFuse compiles none of those kernels yet. Both times are for its kernels, which "
            "may be slower than the stock ones."
        )
    return notes
