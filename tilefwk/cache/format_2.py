"""Format 2, in which one measured key served both templates of a matmul or of TND attention.

This module is frozen: it has its own copy of the rules by which that release chose a template.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from tilefwk.cache import format_1
from tilefwk.cache.format_1 import Upgraded
from tilefwk.cache.key import canonical_json, digest

_HARNESS = digest("on-device")  # the one program that always checked its outputs
_BANK_BUFFERS = {"l1_bytes": 2**19, "l0a_bytes": 2**16, "l0b_bytes": 2**16, "l0c_bytes": 2**17}


def checked_tilings(runs: Iterable[Mapping[str, Any]]) -> set[tuple[str, str]]:
    """Return the kernel's hash and the tiling of each run whose output was judged."""
    judged = (run for run in runs if run["checked_by"] or run["program"] == _HARNESS)
    return {(run["hash"], canonical_json(run["tiling"])) for run in judged}


def upgrade_entry(data: Any, checked: set[tuple[str, str]]) -> Upgraded | None:
    """Return None for anything but a sound measured entry of format 2. No other one changes."""
    with suppress(*format_1.UNSOUND):
        manifest, blobs = format_1.unpacked(data, container_version=2)
        key, tiling = manifest["key"], manifest["tiling"]
        if not key["time_source"].startswith("measured") or "operator" in manifest:
            return None
        old_hash = digest(f"{key['problem']}\n{key['time_source']}")
        problem = json.loads(key["problem"])
        manifest["gain_range"] = []  # format 1 kept the model's, which says nothing of a device
        has_won = not manifest["is_default"] and tiling != manifest.get("stand_in")
        if has_won and problem["op"]["kind"] != "triton":  # whose configs are always compared
            run = _runs_hash(problem, key["time_source"]), canonical_json(tiling)
            manifest |= {} if run in checked else {"is_unchecked": True}
        if operator := _operator(problem, tiling):
            manifest["operator"] = operator
            # Every operator but MatMulV3 has one name in a matmul's key.
            is_v2 = (problem["op"]["kind"], operator) == ("matmul", "own")
            problem["op"]["operator"] = "MatMulV2" if is_v2 else operator
            family = problem["chip"], format_1.family_of(problem["op"]), problem["settings"]
            key["problem"] = canonical_json(problem)
            key["family_hash"] = digest("".join(map(canonical_json, family)))
        return Upgraded(old_hash, key, manifest, blobs)
    return None


def _runs_hash(problem: dict[str, Any], time_source: str) -> str:
    op = problem["op"]
    if op["kind"] == "custom":
        whole = format_1.with_defaults(op)
        op = {name: whole[name] for name in ("kind", "op", "source", "shape", "l2")}
    return format_1.runs_hash(problem | {"op": op}, time_source)


def _operator(problem: dict[str, Any], tiling: Mapping[str, Any]) -> str:
    """Return the operator that the op must name to get this tiling's template, if any."""
    op, chip = format_1.with_defaults(problem["op"]), problem["chip"]
    chip = format_1.part_figures(chip["name"], chip.get("family", "")) | chip
    if chip["npu_arch"] != 2201:
        return ""
    if op["kind"] == "attention":
        return "own" if "order" not in tiling and _takes_an_order(op, chip) else ""
    if op["kind"] != "matmul" or not _has_two_templates(op, chip):
        return ""
    is_bank = "tiling_enable" in tiling
    return "" if is_bank == _is_bank_by_default(op) else "MatMulV3" if is_bank else "own"


def _takes_an_order(op: dict[str, Any], chip: dict[str, Any]) -> bool:
    lengths = op["q_lens"]
    queries = op["batch"] * lengths if isinstance(lengths, int) else sum(lengths)
    return bool(
        (op["layout"], op["training"], op["prefix"]) == ("TND", False, 0)
        and op["head_dim"] == op["head_dim_v"] <= 256
        and op["sparse_mode"] in (0, 3, 4)
        and chip["vector_cores"] >= 2 * chip["cube_cores"]
        and op["batch"] + queries // 128 <= 2**18
    )


def _has_two_templates(op: dict[str, Any], chip: dict[str, Any]) -> bool:
    types = ("fp16", "bf16", "fp32") if op["weight_format"] == "ND" else ("fp16", "bf16")
    is_single = op["batch"] == 1 and not op["group_tokens"] and op["m"] * op["n"] * op["k"] > 0
    is_known = chip["cube_cores"] in (20, 24) and _BANK_BUFFERS.items() <= chip.items()
    return (
        is_known and is_single and op["out_dtype"] in types and {*op["dtype"]} == {op["out_dtype"]}
    )


def _is_bank_by_default(op: dict[str, Any]) -> bool:
    m, n, k = op["m"], op["n"], op["k"]
    is_linear = op["trans_b"] and not (op["trans_a"] or op["bias"]) and op["weight_format"] == "ND"
    is_direct = k <= 65535 and (k % 128 == 0 or k in (16, 32, 48, 64, 80, 96, 112, 192))
    is_decode = is_linear and is_direct and m <= 128 and op["out_dtype"] != "fp32"
    return bool(not is_decode or k >= 27392 or (min(m, n) <= 64 and k >= 16384))
