"""The recorded verdicts of the vendor's compiler, and the kernels that they are for."""

import json
from importlib.util import module_from_spec, spec_from_file_location

import tilefwk
from support.reference import shared

_SIZES = {"m", "n", "k", "rows", "cols"}


def recorded():
    return json.loads(shared("vectors/triton_verdicts.json").read_text())


def module_of(text, path):
    """From a file, since Triton reads a kernel's source."""
    path.write_text(text)
    spec = spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def kernels_text():
    vectors = recorded()
    return "\n\n".join([vectors["preamble"], *vectors["kernels"].values()])


def verdict_of(kernel, dtype, blocks, soc, **options):
    names = [name for name in kernel.arg_names if name not in blocks]
    signature = {name: "i32" if name in _SIZES else f"*{dtype}" for name in names}
    return tilefwk.check_triton(kernel, signature, blocks, soc, **options)


def as_recorded(verdict):
    if verdict.verdict == "fits":
        return {"verdict": "fits", "used_bytes": verdict.used_bytes, "dropped": verdict.dropped}
    return {
        "verdict": verdict.verdict,
        "buffer": verdict.buffer,
        "required_bits": verdict.required_bytes and 8 * verdict.required_bytes,
        "available_bits": verdict.available_bytes and 8 * verdict.available_bytes,
    }
