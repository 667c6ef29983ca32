"""PyPTO and Triton tile settings, as Python modules. Workload text is only ever a literal."""

import textwrap
from collections.abc import Callable, Sequence

from tilefwk.kinds.languages import TileSetting
from tilefwk.kinds.protocols import PyptoForm, TritonForm
from tilefwk.report.export.kernels import STATUS_NOTES, Exported, caveat_notes, timing_text
from tilefwk.serving.plans.kernel import KernelPlan

_FACTS = (
    *("index", "name", "kind", "hash", "status", "timing", "time_us", "gain", "is_tie"),
    "is_refuted",
)


def pypto_module(kernels: Sequence[Exported], soc: str) -> str:
    usage = 'Call a kernel\'s "set_tiles" inside your PyPTO function, ahead of the op.'
    return _module("pypto", usage, "set_tiles", pypto_setting, kernels, soc)


def triton_module(kernels: Sequence[Exported], soc: str) -> str:
    usage = (
        'Put a kernel\'s "config" in the list of tilefwk.autotune or triton.autotune, under your '
        'own block names. Read its "note" first.'
    )
    return _module("triton", usage, "config", triton_setting, kernels, soc)


def pypto_setting(plan: KernelPlan) -> TileSetting:
    if isinstance(plan.template, PyptoForm):
        return plan.template.pypto_setting(plan.values)
    return _no_form(plan, "PyPTO")


def triton_setting(plan: KernelPlan) -> TileSetting:
    if isinstance(plan.template, TritonForm):
        return plan.template.triton_setting(plan.values)
    return _no_form(plan, "Triton")


def _no_form(plan: KernelPlan, language: str) -> TileSetting:
    return TileSetting(None, f"a tiling of kind {plan.op.kind} has no {language} form")


def _module(
    package: str,
    usage: str,
    key: str,
    setting_of: Callable[[KernelPlan], TileSetting],
    kernels: Sequence[Exported],
    soc: str,
) -> str:
    notes = (
        f"Tile settings written by tilefwk export. Times are {timing_text(kernels)}, for the "
        f"kernel that was tuned: one compiled by {package} may differ.",
        usage,
        *caveat_notes(kernels),
        *STATUS_NOTES,
    )
    lines = [f"# {line}" for note in notes for line in textwrap.wrap(note, 98)]
    lines += ["", f"import {package}", "", f"SOC = {soc!a}", ""]
    settings = [
        TileSetting(None, each.result.apply_note)
        if each.result.is_refuted
        else setting_of(each.plan)
        for each in kernels
    ]
    for number, setting in enumerate(settings):
        # PyPTO parses the source of what a jitted function calls, and cannot parse a lambda's.
        if package == "pypto" and setting.code:
            lines += ["", f"def {key}_{number}():", f"    return {setting.code}", ""]
            settings[number] = setting._replace(code=f"{key}_{number}")
    lines += ["", "KERNELS = ["]
    for kernel, setting in zip(kernels, settings, strict=True):
        facts = kernel.facts()
        fields = {name: facts[name] for name in _FACTS} | dict(setting.details)
        fields |= {"note": setting.note} if setting.note else {}
        lines += ["    {", *(f"        {name!a}: {value!a}," for name, value in fields.items())]
        lines += [f"        {key!a}: {setting.code},", "    },"]
    return "\n".join([*lines, "]", ""])
