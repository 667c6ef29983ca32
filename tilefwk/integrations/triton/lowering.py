"""A process that lowers one kernel to MLIR, and then becomes the vendor's compiler.

It is a process of its own so that it can be ended at a time limit, and since Triton cannot compile
where its interpreter is on. `triton.compile` would need CANN, so this drives the stages.
"""

import json
import math
import os
import re
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

# triton-ascend's options, and the flags for which it passes them to the compiler.
_FLAGS = {
    "multibuffer": "enable-auto-multi-buffer",
    "enable_auto_bind_sub_block": "enable-auto-bind-sub-block",
    "enable_hivm_auto_cv_balance": "enable-hivm-auto-cv-balance",
    "sync_solver": "enable-hivm-graph-sync-solver",
    "unit_flag": "enable-hivm-unit-flag-sync",
    "inject_barrier_all": "enable-hivm-inject-barrier-all-sync",
    "inject_block_all": "enable-hivm-inject-block-all-sync",
    "limit_auto_multi_buffer_only_for_local_buffer": (
        "limit-auto-multi-buffer-only-for-local-buffer"
    ),
    "limit_auto_multi_buffer_of_local_buffer": "limit-auto-multi-buffer-of-local-buffer",
    "set_workspace_multibuffer": "set-workspace-multibuffer",
    "tile_mix_vector_loop": "tile-mix-vector-loop",
    "tile_mix_cube_loop": "tile-mix-cube-loop",
    "disable_auto_inject_block_sync": "disable-auto-inject-block-sync",
}
_FIXED_FLAGS = (
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
    "--enable-memory-display",
)


class Rebuilder:
    """Evaluates the expressions of `source.py`. They come from the caller, never from a store."""

    def __init__(self, functions: list[dict[str, Any]]) -> None:
        import triton.language as tl

        self._functions, self._jitted = functions, dict[int, Any]()
        self._scope = {
            "function": self.function,
            "module": import_module,
            "attribute": lambda module, name: reduce(
                getattr, name.split("."), import_module(module)
            ),
            "constexpr": tl.constexpr,
            "dtype": tl.dtype,
            "inf": math.inf,
            "nan": math.nan,
        }

    def value(self, expression: str) -> Any:
        return eval(expression, self._scope)

    def function(self, number: int) -> Any:
        import triton

        if number not in self._jitted:
            source, module = self._functions[number], ModuleType(f"kernel_{number}")
            for name, expression in source["names"].items():
                _assign(module, name, self.value(expression))
            file = Path(f"{module.__name__}.py").absolute()  # Triton reads the source from there
            file.write_text(text := f"from __future__ import annotations\n{source['text']}")
            exec(compile(text, file, "exec"), vars(module))
            self._jitted[number] = triton.jit(getattr(module, source["name"]))
        return self._jitted[number]


def _assign(holder: Any, dotted_name: str, value: Any) -> None:
    *path, last = dotted_name.split(".")
    for name in path:
        holder = vars(holder).setdefault(name, ModuleType(name))
    setattr(holder, last, value)


def _lower(request: dict[str, Any]) -> list[str]:
    """Writes kernel.mlir, and gives the compiler's flags."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import ASTSource, make_backend

    rebuilder, target = Rebuilder(request["functions"]), GPUTarget("npu", request["soc"], 0)
    backend, context, stages = make_backend(target), ir.context(), dict[str, Any]()
    options = backend.parse_options(request["options"])
    backend.add_stages(stages, options)
    ir.load_dialects(context)
    constants = {name: rebuilder.value(each) for name, each in request["constants"].items()}
    source = ASTSource(rebuilder.function(0), request["signature"], constants)
    codegen = backend.get_codegen_implementation()
    module = source.make_ir(options, codegen, backend.get_module_map(), context)
    metadata = {"hash": "", "target": target, **vars(options)}
    text = stages["ttadapter"](stages["ttir"](module, metadata), metadata)
    Path("kernel.mlir").write_text(re.sub(r', mix_mode\s*=\s*"[^"]*"', "", text))
    given = {flag: metadata.get(option) for option, flag in _FLAGS.items()}
    flags = (f"--{flag}={value}" for flag, value in given.items() if value is not None)
    return [f"--target={request['soc']}", *flags, *_FIXED_FLAGS]


def main(folder: str, compiler: str) -> None:
    os.chdir(folder)
    try:
        flags = _lower(json.loads(Path("request.json").read_text()))
    except Exception as error:  # noqa: BLE001 (whatever it is, it is the verdict's message)
        from tilefwk.integrations.triton.failures import reason_of

        sys.exit(f"error: {reason_of(error)}")
    os.execv(compiler, [compiler, "kernel.mlir", "-o", "kernel", *flags])


if __name__ == "__main__":
    main(*sys.argv[1:])
