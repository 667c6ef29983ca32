"""A process that lowers one kernel to MLIR, and then becomes the vendor's compiler.

It is a process of its own so that it can be ended at a time limit, and since Triton cannot compile
where its interpreter is on. `triton.compile` would need CANN, so this drives the stages.
"""

import inspect
import json
import math
import os
import subprocess
import sys
from contextlib import suppress
from functools import reduce
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

REQUEST_FILE, FLAGS_FILE = "request.json", "flags.txt"  # in the working folder
_CANN_VERSION = (9, 2, 0)  # the one that goes with triton-ascend 3.6, which asks for it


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

    def function(self, number: int, is_constexpr: bool = False) -> Any:
        import triton

        if number not in self._jitted:
            source, module = self._functions[number], ModuleType(f"kernel_{number}")
            for name, expression in source["names"].items():
                _assign(module, name, self.value(expression))
            file = Path(f"{module.__name__}.py").absolute()  # Triton reads the source from there
            file.write_text(text := f"from __future__ import annotations\n{source['text']}")
            exec(compile(text, file, "exec"), vars(module))
            decorator = triton.constexpr_function if is_constexpr else triton.jit
            self._jitted[number] = decorator(getattr(module, source["name"]))
        return self._jitted[number]


def _assign(holder: Any, dotted_name: str, value: Any) -> None:
    *path, last = dotted_name.split(".")
    for name in path:
        holder = vars(holder).setdefault(name, ModuleType(name))
    setattr(holder, last, value)


def _compile(request: dict[str, Any], compiler: str) -> None:
    """Runs Triton's stages. The last never returns, since it starts the compiler."""
    from triton._C import libtriton
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import ASTSource, make_backend

    rebuilder, target = Rebuilder(request["functions"]), GPUTarget("npu", request["soc"], 0)
    backend, context, stages = make_backend(target), libtriton.ir.context(), dict[str, Any]()
    # Triton 3.2.0 loads a backend by its path, so an import would give another copy of its module.
    _stand_in_for_cann(backend.add_stages.__globals__, request, compiler)
    options, function = backend.parse_options(request["options"]), rebuilder.function(0)
    constants = {name: rebuilder.value(each) for name, each in request["constants"].items()}
    signature = {name: _as_tuples(each) for name, each in request["signature"].items()}
    if "constexprs" in inspect.signature(ASTSource).parameters:  # then it lists every argument
        types = signature | dict.fromkeys(constants, "constexpr")
        signature = {name: types[name] for name in function.arg_names}
    source = ASTSource(function, signature, constants)
    given = {"stages": stages, "options": options, "target": target, "context": context}
    _call(backend.add_stages, given | {"language": getattr(source, "language", None)})
    for path in ("ir", "buffer_ir", "ascend.ir"):
        with suppress(AttributeError):  # 3.2.0 has only the first
            attrgetter(path)(libtriton).load_dialects(context)
    backend.load_dialects(context)
    given["codegen_fns"] = _call(backend.get_codegen_implementation, given)
    module = _call(source.make_ir, given | {"module_map": backend.get_module_map()})
    metadata = {"hash": "", "target": target, **vars(options)}
    for stage in stages.values():
        module = stage(module, metadata)


def _stand_in_for_cann(names: dict[str, Any], request: dict[str, Any], compiler: str) -> None:
    """Lets the installed Triton choose the compiler's flags, as it would on that chip."""
    from triton.backends.ascend import utils

    def become_compiler(words: list[str], **options: Any) -> Any:
        if Path(words[0]).name == Path(compiler).name and "-o" in words:
            Path(FLAGS_FILE).write_text(" ".join(words))
            os.execv(compiler, [compiler, *words[1:], "--enable-memory-display"])
        return subprocess.run(words, **options)

    cube_cores, vector_cores = request["cores"]
    names["subprocess"] = SimpleNamespace(**vars(subprocess) | {"run": become_compiler})
    names["NPUUtils"] = lambda: SimpleNamespace(
        get_arch=lambda: request["soc"],
        get_aicore_num=lambda: cube_cores,
        get_aivector_core_num=lambda: vector_cores,
        get_device_limit=lambda: (False, cube_cores, vector_cores),
    )
    utils.get_cann_version = lambda: _CANN_VERSION


def _call(function: Any, values: dict[str, Any]) -> Any:
    """Passes the values that a function names, since each release of the fork names others."""
    return function(**{name: values[name] for name in inspect.signature(function).parameters})


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def main(compiler: str) -> None:
    try:
        _compile(json.loads(Path(REQUEST_FILE).read_text()), compiler)
    except Exception as error:  # noqa: BLE001 (whatever it is, it is the verdict's message)
        from tilefwk.integrations.triton.failures import reason_of

        sys.exit(f"error: {reason_of(error)}")
    sys.exit("error: Triton never started the compiler")


if __name__ == "__main__":
    main(sys.argv[1])
