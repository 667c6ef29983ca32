"""A C++11 header. Text from a workload appears only in escaped string literals."""

import string
import textwrap
from collections.abc import Iterator, Sequence

from tilefwk.cache.key import canonical_json, digest
from tilefwk.report.export.kernels import STATUS_NOTES, UNTUNED, Exported, caveat_notes, timing_text

_PLAIN = frozenset((string.ascii_letters + string.digits + " _-+.,:()[]{}=").encode())
_INT64 = range(-(2**63) + 1, 2**63)
_DECLARATIONS = """
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tilefwk {

struct Parameter {
  const char* name;
  std::int64_t value;  // 0 where the parameter is not a whole number
  const char* text;
};

struct Kernel {
  const char* name;
  const char* hash;
  const char* op;      // as JSON; the tiling is checked for exactly this op
  const char* status;
  const char* timing;
  const char* apply;
  bool is_tie;
  double default_us;   // 0 where there is no time
  double time_us;
  std::uint64_t tiling_key;
  std::uint64_t block_dim;
  std::uint64_t workspace_bytes;
  const Parameter* parameters;
  std::size_t parameter_count;
  const std::uint8_t* tiling_data;
  std::size_t tiling_data_bytes;
  bool is_refuted;
};
"""
_FUNCTIONS = f"""
constexpr std::size_t kKernelCount = sizeof(kKernels) / sizeof(kKernels[0]);

// By hash, or the first of this name. Null if there is none, or if it is untuned or refuted.
static inline const Kernel* FindKernel(const char* name_or_hash) {{
  for (const Kernel& kernel : kKernels) {{
    if (!std::strcmp(kernel.hash, name_or_hash) || !std::strcmp(kernel.name, name_or_hash)) {{
      return std::strcmp(kernel.status, "{UNTUNED}") && !kernel.is_refuted ? &kernel : nullptr;
    }}
  }}
  return nullptr;
}}

static inline const Parameter* FindParameter(const Kernel& kernel, const char* name) {{
  for (std::size_t index = 0; index < kernel.parameter_count; ++index) {{
    if (!std::strcmp(kernel.parameters[index].name, name)) return &kernel.parameters[index];
  }}
  return nullptr;
}}

}}  // namespace tilefwk

#endif
"""


def cpp_header(kernels: Sequence[Exported], soc: str) -> str:
    title = f"Tilings written by tilefwk export. Times are {timing_text(kernels)}."
    notes = title, *caveat_notes(kernels), *STATUS_NOTES
    lines = [f"// {line}" for note in notes for line in textwrap.wrap(note, 96)]
    guard = f"TILEFWK_{digest(''.join(kernel.plan.hash for kernel in kernels)).upper()}_H"
    lines += [
        "",
        f"#ifndef {guard}",
        f"#define {guard}",
        _DECLARATIONS,
        f"constexpr char kSoc[] = {_literal(soc)};",
    ]
    for number, kernel in enumerate(kernels):
        lines += _arrays(number, kernel)
    rows = (f"  {{{', '.join(_fields(number, each))}}}," for number, each in enumerate(kernels))
    return "\n".join([*lines, "", "constexpr Kernel kKernels[] = {", *rows, "};", _FUNCTIONS])


def _arrays(number: int, kernel: Exported) -> Iterator[str]:
    yield f"\nconstexpr Parameter kParameters{number}[] = {{"
    for name, value in sorted(kernel.plan.tiling.items()):
        whole = int(value) if isinstance(value, int) and value in _INT64 else 0
        yield f"  {{{_literal(name)}, {whole}, {_literal(str(value))}}},"
    yield "};"
    yield f"alignas(8) constexpr std::uint8_t kTilingData{number}[] = {{"
    data = kernel.plan.launch.tiling_data or b"\0"  # C++ has no empty array
    for start in range(0, len(data), 16):
        yield "  " + " ".join(f"{byte:#04x}," for byte in data[start : start + 16])
    yield "};"


def _fields(number: int, kernel: Exported) -> Iterator[str]:
    facts, plan = kernel.facts() | {"op": canonical_json(kernel.plan.op.identity())}, kernel.plan
    yield from (_literal(facts[key]) for key in ("name", "hash", "op", "status", "timing", "apply"))
    yield "true" if facts["is_tie"] else "false"
    yield from (repr(float(facts[key] or 0)) for key in ("default_us", "time_us"))
    yield from (f"{facts[key]}ULL" for key in ("tiling_key", "block_dim", "workspace_bytes"))
    yield f"kParameters{number}, {len(plan.tiling)}"
    yield f"kTilingData{number}, {len(plan.launch.tiling_data)}"
    yield "true" if facts["is_refuted"] else "false"


def _literal(text: str) -> str:
    """Octal escapes end after three digits; hexadecimal ones would swallow what follows."""
    escaped = (
        chr(byte) if byte in _PLAIN else '\\"' if byte == ord('"') else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(escaped)}"'
