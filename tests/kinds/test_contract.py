"""Every kind, through the core and each protocol that it offers."""

import ast

import numpy as np
import pytest

from support.cli import ADD, ATTENTION, GRAPH, MATMUL
from support.template_contract import (
    assert_computes_the_right_thing,
    assert_keeps_contract,
    legal_tilings,
    make_template,
)
from tilefwk.base.hardware import find_chip
from tilefwk.cache.args_binding import bind_launch
from tilefwk.kinds import protocols
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.protocols import ListedSpace
from tilefwk.kinds.registry import composition_of, kind_names, parse_op, template_for
from tilefwk.kinds.target import Target
from tilefwk.space import TilingSpace, as_tiling

INDEXER = {"kind": "sparse_indexer_grad", "dtype": "bf16", "layout": "TND", "sparse_mode": 3}
SAMPLES = {
    "add": ADD,
    "matmul": MATMUL,
    "batched matmul": MATMUL | {"batch": 3},
    "attention": ATTENTION,
    "stock decode": ATTENTION
    | {"layout": "TND", "q_lens": 1, "kv_lens": [900, 40, 300] * 12, "page_size": 128},
    "indexer": INDEXER
    | {"q_lens": [30, 5], "kv_lens": [30, 5], "q_heads": 64, "head_dim": 128, "topk": 2048},
    "custom": {
        "kind": "custom",
        "name": "k",
        "parameters": {"block": [16, 32], "mode": ["a", "b"]},
    },
    "fixed": {"kind": "fixed", "op": "HcPre", "tokens": 64, "hidden": 4096},
    "graph": GRAPH,
    "settings": dict.fromkeys(("model", "config", "device", "release", "script", "traffic"), "x")
    | {"kind": "settings", "ranks": 1, "clients": 8}
    | {"choices": {"max-num-seqs": [8, 16], "enforce-eager": [False], "A": ["AIV"]}},
    "triton": {"kind": "triton", "op": "k", "source": "0", "triton": "3.2.0", "device": "npu"}
    | {"configs": [{"BLOCK": 16}, {"BLOCK": 32, "multibuffer": False}]},
}


def _tiling_bytes(template, tiling):
    launch = template.launch(tiling)
    assert len(launch.tiling_data) % 4 == 0
    assert launch.block_dim >= 1
    slots = bind_launch(launch, template.inputs, template.outputs).slots
    assert sum(slot.holds == "input" for slot in slots) == len(template.inputs)


def _tiling_space(template, _tiling):
    found = template.tilings_for_cores(np.array([template.core_count]))
    legal = [as_tiling(row) for row in found[template.legal(found)]]
    assert legal
    assert template.faults(template.launch(legal[0])) == []


def _user_space(template, _tiling):
    assert template.baselines[0] == template.default_tiling()
    assert all(template.violations(each) == [] for each in template.baselines)


def _listed_space(template, tiling):
    assert template.listed()[0] == (template.describe(template.default_tiling()), None)
    assert (template.describe(tiling), None) in template.listed() or not template.is_whole_list


def _code(setting):
    assert setting.note if setting.code is None else ast.parse(setting.code, mode="eval")


def _request_order(template, tiling):
    assert sorted(template.order(tiling)) == list(range(len(template.op.kv_lens)))


def _bank_form(template, tiling):
    knowledge = template.knowledge(tiling)
    assert len(knowledge) == 23
    assert template.knowledge(pinned_tiling(template, knowledge)) == knowledge


PROMISES = {
    protocols.TilingBytes: _tiling_bytes,
    TilingSpace: _tiling_space,
    protocols.UserSpace: _user_space,
    ListedSpace: _listed_space,
    protocols.PyptoForm: lambda template, tiling: _code(template.pypto_setting(tiling)),
    protocols.TritonForm: lambda template, tiling: _code(template.triton_setting(tiling)),
    protocols.RequestOrder: _request_order,
    protocols.BankForm: _bank_form,
}


def templates_of(fields):
    target = Target(find_chip("910B2"))
    if composition := composition_of(parse_op(fields), target):
        assert len(composition.dependencies) == len(composition.kernels)
        assert all(
            before < at for at, each in enumerate(composition.dependencies) for before in each
        )
        return [template_for(kernel, target) for kernel in composition.kernels]
    return [make_template(fields)]


def test_every_kind_has_a_sample():
    assert sorted({fields["kind"] for fields in SAMPLES.values()}) == kind_names()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_kind_keeps_the_promise_of_all_that_it_offers(name):
    for template in templates_of(SAMPLES[name]):
        assert_keeps_contract(template, count=2)
        if isinstance(template, protocols.Executable):
            assert_computes_the_right_thing(template, count=1)
        for protocol, assert_promise in PROMISES.items():
            if isinstance(template, protocol):
                for tiling in legal_tilings(template, 2):
                    assert_promise(template, tiling)
