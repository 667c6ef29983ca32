"""Format 1, whose keys held every figure of the chip and every field of the op.

This module and format_1.json are frozen: they use nothing that a later release may change.
"""

import json
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from tilefwk.cache.key import canonical_json, digest

UNSOUND = (struct.error, ValueError, KeyError, TypeError, AttributeError, RecursionError)
_PREFIX = struct.Struct("<4sI5I")
_CHECKSUM_BYTES = 16
_CALL = re.compile(rb"(?<=CALL)[0-9a-f]{16}")
_USUAL_PARTS = {"A2": "Ascend910B2", "A3": "Ascend910_9382", "950": "Ascend950PR_9579"}


@dataclass(frozen=True)
class Upgraded:
    """An entry under its key of the next format."""

    old_hash: str
    key: dict[str, str]
    manifest: dict[str, Any]
    blobs: list[bytes]

    @property
    def hashes(self) -> dict[str, str]:
        key = self.key
        return {
            "hash": digest(f"{key['problem']}\n{key['time_source']}"),
            "problem_hash": digest(key["problem"]),
            "family_hash": key["family_hash"],
        }

    def to_bytes(self, new_hashes: Mapping[str, str]) -> bytes:
        """A graph calls its kernels by hash, so it needs their new ones, by their old."""
        header, topology, programs, ready = self.blobs
        if json.loads(self.key["problem"])["op"]["kind"] == "graph":
            programs = _CALL.sub(
                lambda old: new_hashes.get(old[0].decode(), old[0].decode()).encode(), programs
            )
        manifest = canonical_json(self.manifest | {"key": self.key}).encode()
        parts = (manifest, header, topology, programs, ready)
        body = _PREFIX.pack(b"TFWK", 2, *map(len, parts)) + b"".join(parts)
        return body + blake2b(body, digest_size=_CHECKSUM_BYTES).digest()


def upgrade_entry(data: Any) -> Upgraded | None:
    """Return None for anything but a sound entry of format 1."""
    with suppress(*UNSOUND):
        manifest, blobs = unpacked(data, container_version=1)
        problem, time_source = manifest["key"]["problem"], manifest["key"]["timer"]
        key = _new_key(json.loads(problem), time_source)
        return Upgraded(digest(f"{problem}\n{time_source}"), key, manifest, blobs)
    return None


def unpacked(data: Any, container_version: int) -> tuple[dict[str, Any], list[bytes]]:
    """Return an entry's manifest and blobs, or raise one of UNSOUND."""
    body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    magic, version, *lengths = _PREFIX.unpack_from(body)
    ends = list(accumulate(lengths, initial=_PREFIX.size))
    is_whole = blake2b(body, digest_size=_CHECKSUM_BYTES).digest() == checksum
    if (magic, version, is_whole, ends[-1]) != (b"TFWK", container_version, True, len(body)):
        raise ValueError
    text, *blobs = (body[start:end] for start, end in pairwise(ends))
    canonical_json(manifest := json.loads(text))  # refuses NaN
    return manifest, blobs


def was_calibrated(time_source: str) -> bool:
    """Whether an entry of format 1 was simulated under other constants than the shipped ones."""
    return time_source.startswith("simulated") and time_source not in _facts()["shipped_models"]


def part_figures(name: str, family: str) -> dict[str, Any]:
    """Of the part of this name; if there was none, of its family's usual part."""
    parts = _facts()["parts"]
    values = parts.get(name) or parts[_USUAL_PARTS.get(family, "Ascend910B2")]
    return dict(zip(_facts()["figures"], values, strict=True))


def chip_key(figures: Mapping[str, Any]) -> dict[str, Any]:
    """The name, and those of these figures that the part of that name did not have."""
    part = part_figures(figures["name"], figures["family"])
    named = ("name",) if part["name"] == figures["name"] else ("name", "family")
    return {key: each for key, each in figures.items() if key in named or each != part.get(key)}


def runs_hash(problem: Mapping[str, Any], time_source: str) -> str:
    """What format 1 kept this problem's device runs under.

    Runs outlive their entry, and a hash alone cannot be upgraded, so they stay under that hash.
    """
    return digest(runs_text(problem, time_source))


def runs_text(problem: Mapping[str, Any], time_source: str) -> str:
    chip, op, defaults = problem["chip"], problem["op"], _facts()["defaults"]
    if op["kind"] != "custom":  # its runs do not depend on its space
        op = with_defaults(op)
    if op["kind"] == "vector":
        op["nodes"] = [defaults["vector node"] | node for node in op["nodes"]]
    whole = {**problem, "chip": part_figures(chip["name"], chip.get("family", "")) | chip, "op": op}
    return f"{canonical_json(whole)}\n{time_source}"


def with_defaults(op: Mapping[str, Any]) -> dict[str, Any]:
    return {**_facts()["defaults"].get(op["kind"], {}), **op}


def family_of(op: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the fields of a key share with those of its neighbours."""
    family = {
        key: each for key, each in op.items() if key not in _facts()["size_fields"][op["kind"]]
    }
    return family | ({"grouped": "group_tokens" in op} if op["kind"] == "matmul" else {})


def _new_key(problem: dict[str, Any], time_source: str) -> dict[str, str]:
    whole, kind = problem["op"], problem["op"]["kind"]
    chip, op = chip_key(problem["chip"]), _without_defaults(whole, kind)
    if kind == "vector" and "nodes" in op:
        op["nodes"] = [_without_defaults(node, "vector node") for node in op["nodes"]]
    family = family_of(op)
    if kind == "custom":
        shape = whole["shape"]
        family = {key: whole[key] for key in ("kind", "op", "source", "l2")} | {
            "shape": {
                k: each if isinstance(each, str | bool) else None for k, each in shape.items()
            },
            "parameters": list(whole["parameters"]),
        }
    text = "".join(map(canonical_json, (chip, family, problem["settings"])))
    return {
        "problem": canonical_json(problem | {"chip": chip, "op": op}),
        "time_source": time_source,
        "family_hash": digest(text + time_source if kind == "custom" else text),
    }


def _without_defaults(fields: Mapping[str, Any], record: str) -> dict[str, Any]:
    defaults = _facts()["defaults"][record]
    return {key: each for key, each in fields.items() if each != defaults.get(key, ...)}


@cache
def _facts() -> dict[str, Any]:
    facts: dict[str, Any] = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return facts
