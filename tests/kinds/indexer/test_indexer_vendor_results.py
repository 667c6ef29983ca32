import json
import struct
from dataclasses import replace
from itertools import pairwise

import pytest

from support.reference import shared
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.indexer import KIND, rows
from tilefwk.kinds.indexer.rules import INPUT_NAMES, Call, first_broken_rule
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.registry import Status, parse_op, template_for
from tilefwk.kinds.target import Target


@pytest.fixture(scope="module")
def vectors():
    return json.loads(shared("vectors/sli_vectors.json").read_text())


def make(case, **fields):
    chip = replace(find_chip("910B2"), cube_cores=case["aic"], vector_cores=2 * case["aic"])
    common = {"topk": case["K"], "sparse_mode": case["mask_mode"], "cmp_ratio": case["cmp_ratio"]}
    return template_for(parse_op({"kind": "sparse_indexer_grad"} | common | fields), Target(chip))


def host_results(case):
    requests = case["B"] if case["layout"] == "TND" else 1  # TND gives totals
    template = make(
        case,
        layout=case["layout"],
        batch=case["B"],
        q_lens=case["S1"] // requests,
        kv_lens=case["S2"] // requests,
        q_heads=case["G"],
        deterministic=case["deterministic"],
    )
    launch = template.launch(template.default_tiling())
    assert template.faults(launch) == []
    return read(launch)


def read(launch):
    cores, factor, total, *starts, per_core, init_total = struct.unpack_from(
        "<I4xqq25qI4xq", launch.tiling_data, 72
    )
    return {
        "block_dim": launch.block_dim,
        "core_num": cores,
        "total_size": total,
        "split_factor": factor,
        "bs1_index": starts,
        "init_total": init_total,
        "init_single_core": per_core,
        "tiling_key": launch.tiling_key,
        "workspace_bytes": launch.workspace_bytes,
        "tiling_data_hex": launch.tiling_data.hex(),
    }


def test_the_default_launch_is_the_vendors_byte_for_byte(vectors):
    for case in vectors["host_tiling"]:
        results = host_results(case["input"])
        assert {name: results[name] for name in case["expected"]} == case["expected"]


def test_upstreams_own_figures_hold_where_the_revisions_agree(vectors):
    # They come from a later kernel with narrower top-k widths; these five ignore the width.
    names = ("block_dim", "total_size", "split_factor", "init_total", "init_single_core")
    for case in vectors["upstream_unit_tests"]:
        results = host_results(case["input"] | {"K": 512})
        assert [results[name] for name in names] == [case["expected"][name] for name in names]


def test_the_balanced_reference_is_the_vendors_metadata_split(vectors):
    for vector in vectors["balanced_split"]:
        case = vector["input"]
        lengths = {"q_lens": case["q_lens"], "kv_lens": case["k_lens"]}
        template = make(case, layout="TND", q_heads=8, cmp_residual=case["cmp_residual"], **lengths)
        references = template.reference_tilings()
        even, results = (read(template.launch(references[name])) for name in ("even", "balanced"))
        load = rows.row_loads(rows.row_sums(template.op), rows.vendor_row_cost(case["K"]))
        for name, split in (("max_core_load", results), ("even_split_max_core_load", even)):
            results[name] = max(load[b] - load[a] for a, b in pairwise([*split["bs1_index"], -1]))
        results["total_load"] = load[-1]
        assert {name: results[name] for name in vector["expected"]} == vector["expected"]


def call_of(fields):
    tensors = {
        name: Tensor(tuple(fields[name]), fields.get(f"{name}_dtype", "int32"))
        for name in INPUT_NAMES
        if name in fields
    }
    attributes = (fields[name] for name in ("layout_q", "layout_k", "mask_mode", "cmp_ratio"))
    return Call(tensors, *attributes)


def test_each_invalid_call_breaks_the_rule_that_the_vendor_meets_first(vectors):
    base = vectors["invalid_base"]
    assert first_broken_rule(call_of(base)) is None
    assert first_broken_rule(call_of({key: base[key] for key in base if key != "w"})).number == 1
    for case in vectors["invalid"]:
        assert first_broken_rule(call_of(base | case["change"])).number == case["rule"], case


def test_an_init_split_beyond_32_bits_fails_the_tiling():
    fields = {"batch": 127, "q_lens": 1, "kv_lens": 2**24, "q_heads": 8, "topk": 512}
    attempt = KIND.select(KIND.record.parse(fields), Target(find_chip("910B2")))
    assert attempt.status is Status.FAILED
    assert "32 bits" in str(attempt.error)


def test_the_950_is_declined_with_the_reason():
    op = KIND.record.parse({"q_lens": 8, "kv_lens": 8, "q_heads": 8, "topk": 512})
    target = Target(find_chip("Ascend950PR_9589"))
    assert KIND.attempt([0], op, target).status is Status.PARAM_INVALID
    with pytest.raises(InputError, match="A2 and A3 only"):
        template_for(op, target)
