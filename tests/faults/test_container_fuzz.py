"""Entries and bundles of any bytes, also with a valid checksum around bad contents."""

import json
import math
import os
import struct
from hashlib import blake2b

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilefwk
from support.cli import ADD, ATTENTION, GRAPH, MATMUL, write_ops
from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.bundle import read_bundle, write_bundle
from tilefwk.cache.entry import Entry
from tilefwk.storage.database import Database
from tilefwk.storage.inventory import Selection
from tilefwk.upkeep.bundles import export_bundle, import_bundle
from tilefwk.upkeep.verification import verify_store

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    0.0,
    1e308,
    math.nan,
    10**30,
    "",
    "\0\ud800",
    [],
    [[]],
    {},
    {"": 1},
]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    url = f"sqlite:///{folder}/source.db"
    workload = tilefwk.load(write_ops(folder, [ADD, MATMUL, ATTENTION, GRAPH]))
    tilefwk.tune(workload, direct=True, trials=0, evaluations=5, url=url)
    with Database(url) as database:
        export_bundle(database, Selection(), folder / "bundle")
    return workload, sorted(read_bundle(folder / "bundle"), key=lambda entry: entry.key.problem)


def parts_of(entry):
    """As docs/stored-format.md lays them out."""
    data, value = entry.to_bytes(), entry.value
    (length,) = struct.unpack_from("<I", data, 8)
    return [data[28 : 28 + length], value.header, value.topo, value.bins, value.ready]


def sealed(body):
    return body + blake2b(body, digest_size=16).digest()


def container(parts, version=2):
    return sealed(struct.pack("<4s6I", b"TFWK", version, *map(len, parts)) + b"".join(parts))


def with_manifest(entry, change):
    """`change` edits the manifest in place, and sees the problem in it decoded."""
    text, *blobs = parts_of(entry)
    manifest = json.loads(text)
    manifest["key"]["problem"] = json.loads(manifest["key"]["problem"])
    change(manifest)
    if isinstance(key := manifest.get("key"), dict) and "problem" in key:
        key["problem"] = json.dumps(key["problem"], sort_keys=True, separators=(",", ":"))
    return container([json.dumps(manifest).encode(), *blobs])


def bundle_of(folder, *containers):
    records = b"".join(struct.pack("<I", len(each)) + each for each in containers)
    (folder / "bundle").write_bytes(b"TFWKBNDL\2\0\0\0" + records + bytes(8))
    return folder / "bundle"


def assert_refused_or_harmless(tuned, home, forged):
    workload, entries = tuned
    path = bundle_of(home.parent, forged)
    try:
        with Database() as database:
            import_bundle(database, path)
    except tilefwk.InputError:
        return
    report = tilefwk.replay(workload, read_only=True)
    json.dumps(report.to_json(), allow_nan=False)
    best_us = {entry.key.hash: entry.time_us for entry in entries}
    assert all(each.bound_us <= each.time_us for each in report.kernels if each.hash in best_us)
    with Database() as database:
        verify_store(database)
    for file in home.iterdir():
        file.unlink()


def test_the_documented_layout_is_the_real_one(tuned):
    assert all(container(parts_of(entry)) == entry.to_bytes() for entry in tuned[1])


@settings(max_examples=200)
@given(st.binary(max_size=80), st.sampled_from([b"", b"TFWK\1\0\0\0"]), st.booleans())
def test_any_bytes_are_damaged(data, start, is_sealed):
    with pytest.raises(DamagedEntryError):
        Entry.from_bytes(sealed(start + data) if is_sealed else start + data)


@settings(max_examples=150)
@given(st.data())
def test_any_value_in_a_manifest_is_refused_or_harmless(tuned, home, data):
    def change(holder):
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else [0, -1]))
        inner = holder[key]
        if inner and isinstance(inner, dict | list) and data.draw(st.integers(0, 5)):
            change(inner)
        else:
            holder[key] = data.draw(st.sampled_from(ODD_VALUES))

    def change_somewhere(manifest):
        change(manifest["key"]["problem"] if data.draw(st.booleans()) else manifest)

    entry = data.draw(st.sampled_from(tuned[1]))
    assert_refused_or_harmless(tuned, home, with_manifest(entry, change_somewhere))


@settings(max_examples=100)
@given(st.data())
def test_any_byte_under_a_valid_checksum_is_refused_or_harmless(tuned, home, data):
    parts = parts_of(data.draw(st.sampled_from(tuned[1])))
    part = data.draw(st.sampled_from([0, 1, 2, 3, 3, 3, 4]))
    changed = bytearray(parts[part])
    changed[data.draw(st.integers(0, len(changed) - 1))] ^= data.draw(st.integers(1, 255))
    parts[part] = bytes(changed)
    assert_refused_or_harmless(tuned, home, container(parts))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda manifest: manifest["tiling"].update(cores=1), "not the one in its launch record"),
        (lambda manifest: manifest["tiling"].update(cores=[]), "wrong type"),
        (lambda manifest: manifest["key"].update(family_hash="0" * 16), "not that of its op"),
        (lambda manifest: manifest["key"].update(family_hash="0" * 17), "wrong type"),
        (lambda manifest: manifest["key"].update(problem=[]), "cannot be read"),
        (lambda manifest: manifest.update(sizes=[math.nan]), "not finite"),
        (lambda manifest: manifest.update(config={"x": math.inf}), "cannot be read"),
    ],
)
def test_a_manifest_that_lies_is_refused(tuned, home, tmp_path, change, reason):
    entry = next(each for each in tuned[1] if each.key.fields()["op"]["kind"] == "matmul")
    with Database() as database, pytest.raises(tilefwk.InputError, match=reason):
        import_bundle(database, bundle_of(tmp_path, with_manifest(entry, change)))
    assert not home.exists()


def test_a_container_from_a_newer_version_says_so(tuned):
    with pytest.raises(DamagedEntryError, match="newer tilefwk"):
        Entry.from_bytes(container(parts_of(tuned[1][0]), version=3))


def test_a_pipe_or_a_folder_is_no_bundle_and_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in (pipe, tmp_path):
        with pytest.raises(tilefwk.InputError, match="not a file"):
            list(read_bundle(path))
        with pytest.raises(tilefwk.InputError, match="not a file"):
            write_bundle(path, [])
    assert pipe.is_fifo()


def test_an_export_that_fails_leaves_the_old_bundle_whole(tuned, tmp_path):
    def failing():
        yield tuned[1][0]
        raise OSError(28, "No space left on device")

    write_bundle(path := tmp_path / "bundle", tuned[1])
    with pytest.raises(tilefwk.InputError, match="No space left"):
        write_bundle(path, failing())
    assert (list(read_bundle(path)), list(tmp_path.iterdir())) == (tuned[1], [path])
