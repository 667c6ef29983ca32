"""PyPTO and Triton tile settings, as Python modules. Workload text is only ever a literal."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilefwk.arithmetic import round_up
from tilefwk.ops.matmul.template import DenseTemplate
from tilefwk.ops.matmul.tiles import Tiles, all_hold, buffer_checks
from tilefwk.ops.vector.baseline import ub_limit
from tilefwk.ops.vector.plan import plane
from tilefwk.ops.vector.template import VectorTemplate
from tilefwk.report.export.kernels import STATUS_NOTES, Exported, timing_text
from tilefwk.serving.plan import KernelPlan

_FACTS = ("index", "name", "kind", "hash", "status", "timing", "time_us", "gain", "is_tie")
_ROUNDED = (
    "sizes were rounded to PyPTO's alignment, so the times are of a slightly different tiling"
)
_NO_FIT = "no tile of PyPTO's alignment near this one fits the buffers"


@dataclass(frozen=True)
class Setting:
    code: str | None  # an expression; None where the kernel has no such form
    note: str = ""
    details: dict[str, Any] = field(default_factory=dict)


def pypto_module(kernels: Sequence[Exported], soc: str) -> str:
    usage = 'Call a kernel\'s "set_tiles" inside your PyPTO function, ahead of the op.'
    return _module("pypto", usage, "set_tiles", pypto_setting, kernels, soc)


def triton_module(kernels: Sequence[Exported], soc: str) -> str:
    usage = "Put a kernel's \"config\" in triton.autotune's list, under your own block names."
    return _module("triton", usage, "config", triton_setting, kernels, soc)


def pypto_setting(plan: KernelPlan) -> Setting:
    if isinstance(plan.template, DenseTemplate):
        return _pypto_cube(plan.template, Tiles(*plan.values))
    if isinstance(plan.template, VectorTemplate):
        return _pypto_vector(plan.template, *plan.values[1:4])
    return _no_form(plan, "PyPTO")


def triton_setting(plan: KernelPlan) -> Setting:
    """Triton on Ascend takes neither num_warps nor num_stages."""
    details: dict[str, Any] = {"block_dim": plan.launch.block_dim}
    blocks: dict[str, Any]
    if isinstance(plan.template, DenseTemplate):
        tiles = Tiles(*plan.values)
        blocks = {"BLOCK_M": tiles.base_m, "BLOCK_N": tiles.base_n, "BLOCK_K": tiles.base_k}
        blocks |= {"SPLIT_K": tiles.split_k} if tiles.split_k > 1 else {}
        blocks["multibuffer"] = tiles.l0_buffers == tiles.l1_buffers == 2
    elif isinstance(plan.template, VectorTemplate):
        rows, cols, buffers = plan.values[1:4]
        is_line = plan.template.layout.is_flat and rows == 1
        blocks = {"BLOCK_SIZE": cols} if is_line else {"BLOCK_ROWS": rows, "BLOCK_COLS": cols}
        blocks["multibuffer"] = buffers == 2
        details |= _view(plan.template, rows)
    elif not plan.has_simulation:  # the user's own kernel, whose parameters are its block sizes
        blocks, details = dict(sorted(plan.tiling.items())), {}
    else:
        return _no_form(plan, "Triton")
    return Setting(f"triton.Config({blocks!a})", details=details)


def _pypto_cube(template: DenseTemplate, tiles: Tiles) -> Setting:
    """PyPTO has one L1 depth for both operands, so it gets the smaller step."""
    problem, step = template.problem, min(tiles.step_ka, tiles.step_kb)
    unit, sizes = max(16, problem.fractal_k), (tiles.base_m, tiles.base_n, tiles.base_k)
    single = Tiles(*[1] * len(tiles))._replace(step_ka=step, step_kb=step)
    for m, n, k in zip(*(_aligned(size, unit) for size in sizes), strict=True):
        fitted = single._replace(base_m=m, base_n=n, base_k=k)
        if all_hold(buffer_checks(problem, template.chip, fitted)):
            shapes = f"[{m}, {m}], [{k}, {k * step}], [{n}, {n}]"
            call = f"pypto.set_cube_tile_shapes({shapes}, enable_split_k={tiles.split_k > 1})"
            return Setting(f"lambda: {call}", _ROUNDED * ((m, n, k) != sizes))
    return Setting(None, _NO_FIT)


def _pypto_vector(template: VectorTemplate, rows: int, cols: int, buffers: int) -> Setting:
    for aligned in _aligned(cols, template.layout.aligned_cols):
        if template.ub_use(rows, aligned, buffers) <= ub_limit(template.chip):
            view = _view(template, rows)
            shape = ", ".join(map(str, (rows, aligned)[-len(view["view"]) :]))
            call = f"pypto.set_vec_tile_shapes({shape})"
            return Setting(f"lambda: {call}", _ROUNDED * (aligned != cols), view)
    return Setting(None, _NO_FIT)


def _aligned(size: int, unit: int) -> tuple[int, int]:
    """Rounded up, and rounded down."""
    return round_up(size, unit), max(size // unit, 1) * unit


def _view(template: VectorTemplate, tile_rows: int) -> dict[str, Any]:
    """The line or plane that the tiles cut, and the op's axes that make up the plane's cols."""
    layout = template.layout
    if layout.is_flat and tile_rows == 1:
        return {"view": [layout.cols]}
    last_axis = list(range(len(layout.kernel.space)))[-1:]
    col_axes = last_axis if layout.is_flat else list(layout.col_axes)
    return {"view": list(map(int, plane(layout, tile_rows))), "col_axes": col_axes}


def _no_form(plan: KernelPlan, language: str) -> Setting:
    return Setting(None, f"a tiling of kind {plan.op.kind} has no {language} form")


def _module(
    package: str,
    usage: str,
    key: str,
    setting_of: Callable[[KernelPlan], Setting],
    kernels: Sequence[Exported],
    soc: str,
) -> str:
    notes = (
        f"Tile settings written by tilefwk export. Times are {timing_text(kernels)}, for the "
        f"kernel that was tuned: one compiled by {package} may differ.",
        usage,
        *STATUS_NOTES,
    )
    lines = [f"# {line}" for note in notes for line in textwrap.wrap(note, 98)]
    lines += ["", f"import {package}", "", f"SOC = {soc!a}", "KERNELS = ["]
    for kernel in kernels:
        facts, setting = kernel.facts(), setting_of(kernel.plan)
        fields = {name: facts[name] for name in _FACTS} | setting.details
        fields |= {"note": setting.note} if setting.note else {}
        lines += ["    {", *(f"        {name!a}: {value!a}," for name, value in fields.items())]
        lines += [f"        {key!a}: {setting.code},", "    },"]
    return "\n".join([*lines, "]", ""])
