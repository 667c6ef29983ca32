"""Splitter cases as JSON lines, in the vendor's own terms: BaseInfo and SplitParam."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from tilefwk.base import limits
from tilefwk.base.errors import InputError, located, suggest
from tilefwk.base.text import decoded
from tilefwk.split.geometry import FAR
from tilefwk.split.policies import split
from tilefwk.split.problem import MAX_WORD, SplitProblem, TileParams, whole_number

FILE_POLICIES = ("vendor", "optimal")  # `timed` needs block times, which a line does not hold
REQUIRED = object()

# Defaults are those of the vendor's structures.
CASE_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("core_num", "vec_cube_ratio", "base_info", "split_param"), REQUIRED),
    **dict.fromkeys(("name", "expected", "optimal_max_cost")),
}
BASE_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("b_size", "n2_size", "g_size"), REQUIRED),
    **dict.fromkeys(("s1_size", "s2_size", "actual_len_q_dims", "actual_len_kv_dims"), 0),
    **dict.fromkeys(("sparse_mode", "pre_token", "next_token", "actual_seq_prefix_size"), 0),
    **dict.fromkeys(("is_accum_seq_s1", "is_accum_seq_s2", "atten_mask_flag"), False),
    "is_s1g": True,
    "actual_seq_s1_size": [],
    "actual_seq_s2_size": [],
}
PARAM_FIELDS = {"m_base_size": REQUIRED, "s2_base_size": REQUIRED, "gs1_base_size_of_fd": 8}


@dataclass(frozen=True)
class Case:
    problem: SplitProblem
    params: TileParams
    cores: int
    vec_cube_ratio: int


def split_lines(path: str | os.PathLike[str], policy: str = "vendor") -> Iterator[dict[str, Any]]:
    """The result of each line of a file, shaped like a line's `expected`."""
    if policy not in FILE_POLICIES:
        fix = suggest(policy, FILE_POLICIES)
        raise InputError(f"cannot split a file with the policy {policy!r}", fix, "--policy")
    cases = 0
    for number, line in enumerate(_lines(Path(path)), start=1):
        if not line.strip():
            continue
        with located(file=str(path), place=f"line {number}"):
            case = parse_case(_decode(line))
            result = split(case.problem, case.params, case.cores, case.vec_cube_ratio, policy)
        cases += 1
        yield result.as_json()
    if not cases:
        raise InputError("no cases", "write one JSON object on each line", file=str(path))


def _lines(path: Path) -> list[str]:
    with located(file=str(path)):
        try:
            return decoded(path.read_bytes()).split("\n")
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}", "check the path") from error


def _decode(line: str) -> Any:
    fix = "write one JSON object on each line"
    if len(line) > limits.MAX_WORKLOAD_BYTES:
        raise InputError(f"longer than {limits.MAX_WORKLOAD_BYTES} bytes", fix)
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"not JSON: {error.msg} at character {error.pos + 1}", fix) from error
    except (ValueError, RecursionError) as error:
        raise InputError("not JSON text that can be read", fix) from error


def parse_case(line: Any) -> Case:
    """One decoded line. `split` checks its core count and ratio."""
    case = _fields(line, CASE_FIELDS)
    with located(place="base_info"):
        problem = _problem(_fields(case["base_info"], BASE_FIELDS))
    with located(place="split_param"):
        tiles = _fields(case["split_param"], PARAM_FIELDS)
        params = TileParams(
            whole_number("m_base_size", tiles["m_base_size"], 1, limits.MAX_SPLIT_ROW_HEIGHT),
            *(whole_number(name, tiles[name], 1, MAX_WORD) for name in TileParams._fields[1:]),
        )
    return Case(problem, params, case["core_num"], case["vec_cube_ratio"])


def _fields(given: Any, defaults: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InputError("not a JSON object", f"give the fields {', '.join(list(defaults)[:4])}")
    for name in given:
        if name not in defaults:
            raise InputError("unknown field", suggest(name, defaults), name[:60])
    fields = defaults | given
    for name, value in fields.items():
        if value is REQUIRED:
            raise InputError("missing", "add it", name)
        if isinstance(defaults[name], bool) and value not in (True, False):
            raise InputError(f"{value!r:.40} is not a flag", "write true or false", name)
    return fields


def _problem(base: dict[str, Any]) -> SplitProblem:
    batch = whole_number("b_size", base["b_size"], 1, limits.MAX_BATCH)
    q_lens = _lengths(base, batch, "s1", "actual_len_q_dims")
    kv_lens = _lengths(base, batch, "s2", "actual_len_kv_dims")

    def number(name: str, low: int, high: int) -> int:
        return whole_number(name, base[name], low, high)

    def tokens(name: str) -> int:
        return max(-FAR, min(number(name, -(2**63), 2**63 - 1), FAR))

    return SplitProblem(
        q_lens,
        kv_lens,
        prefix=number("actual_seq_prefix_size", 0, MAX_WORD - max(kv_lens)),
        group_size=number("g_size", 1, 2**16),
        kv_heads=number("n2_size", 1, MAX_WORD // batch),
        masked=bool(base["atten_mask_flag"]),
        sparse_mode=number("sparse_mode", -(2**31), 2**31 - 1),
        pre_token=tokens("pre_token"),
        next_token=tokens("next_token"),
        is_s1g=bool(base["is_s1g"]),
    )


def _lengths(base: dict[str, Any], batch: int, axis: str, dims_name: str) -> tuple[int, ...]:
    name = f"actual_seq_{axis}_size"
    size = whole_number(f"{axis}_size", base[f"{axis}_size"], 0, MAX_WORD)
    dims = whole_number(dims_name, base[dims_name], 0, MAX_WORD)
    if not isinstance(base[name], list):
        raise InputError("not a list", "write a list of lengths, or []", name)
    entries = [whole_number(f"{name}[{at}]", one, 0, MAX_WORD) for at, one in enumerate(base[name])]
    if not entries or dims == 1:
        return (entries[0] if entries else size,) * batch
    if len(entries) < batch:
        fix = f"give one a request, or set {dims_name} to 1"
        raise InputError(f"{len(entries)} entries, but b_size is {batch}", fix, name)
    if not base[f"is_accum_seq_{axis}"]:
        return tuple(entries[:batch])
    lengths = tuple(end - start for start, end in pairwise([0, *entries[:batch]]))
    if min(lengths) < 0:
        fix = f"give running totals, or set is_accum_seq_{axis} to false"
        place = f"{name}[{lengths.index(min(lengths))}]"
        raise InputError("accumulated lengths decrease", fix, place)
    return lengths
