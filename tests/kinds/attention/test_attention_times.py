"""What the cost model says, and what its timing paths may depend on."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from support.template_contract import make_template
from tilefwk.space import as_candidates
from tilefwk.split import compile_splitter, runner

GQA = {"kind": "attention", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "sparse_mode": 3}
MIXED = GQA | {"q_lens": [1] * 20 + [900], "kv_lens": [*range(500, 6500, 300), 2000]}
MILLION = GQA | {"q_lens": 2**20, "kv_lens": 2**20}


def simulated(template, **pins):
    return template.simulate(template.launch(template.complete(pins)))


def test_balancing_on_times_beats_the_vendors_weight_on_a_mixed_batch():
    template = make_template(MIXED)
    vendor, timed = (simulated(template, policy=policy) for policy in (0, 2))
    assert timed.time_us < 0.9 * vendor.time_us
    loads = timed.phases[0].core_us
    assert max(loads) < 1.1 * np.mean(loads)


def test_one_long_row_is_cut_and_pays_for_its_merge():
    template = make_template(GQA | {"kv_heads": 1, "q_lens": 1, "kv_lens": 30_000})
    whole, cut = simulated(template, cores=1), simulated(template)
    assert [phase.name for phase in whole.phases] == ["blocks"]
    assert [phase.name for phase in cut.phases] == ["blocks", "merge"]
    assert cut.phases[1].time_us > 0
    assert cut.time_us < whole.time_us / 3


def test_long_decode_is_bound_by_memory_unless_its_keys_are_in_l2():
    fields = GQA | {"batch": 8, "q_lens": 1, "kv_lens": 4096}
    cold, warm = (simulated(make_template(fields | {"l2": l2})) for l2 in ("cold", "warm"))
    assert cold.bottleneck == "memory"
    assert warm.time_us < 0.7 * cold.time_us


@pytest.mark.parametrize("backward", [False, True])
def test_an_empty_batch_costs_its_launch(backward):
    template = make_template(GQA | {"q_lens": 0, "kv_lens": 0, "backward": backward})
    simulation = simulated(template)
    assert simulation.time_us == pytest.approx(simulation.launch_us, abs=1)
    assert template.bound_us() == 0


def test_the_bound_counts_only_the_scores_that_the_mask_leaves():
    template = make_template(GQA | {"q_lens": 4096, "kv_lens": 4096})
    assert template.bound_us() == pytest.approx(32 * 4096 * 4097 / 2 * 256 / (24 * 4096 * 1800))


@pytest.mark.parametrize("fields", [MIXED, MILLION, MIXED | {"backward": True}])
def test_the_closed_form_follows_the_simulation(fields):
    template = make_template(fields)
    (closed_us,) = template.batch_time_us(
        as_candidates([template.default_tiling()]), template.constants
    )
    assert closed_us == pytest.approx(simulated(template).time_us, rel=0.02)


def test_constants_given_to_the_timer_change_the_time_but_not_the_plan():
    template, tiling = make_template(MIXED), (256, 512, 24, 2, 8)
    slower = {**template.constants, "softmax_cycles": 1.0}
    times = [
        template.batch_time_us(as_candidates([tiling]), constants)[0]
        for constants in (slower, template.constants)
    ]
    assert times[0] > 1.5 * times[1]
    assert template.launch(tiling) == make_template(MIXED).launch(tiling)


def test_python_and_compiled_loops_give_the_same_plans_and_times(monkeypatch):
    tilings = [(m, s, 23, policy, 4) for m in (48, 512) for s in (200, 512) for policy in range(3)]

    def results():
        template = make_template(MIXED)
        times = template.batch_time_us(as_candidates(tilings), template.constants)
        return times.tolist(), [template.launch(tiling) for tiling in tilings]

    compile_splitter()
    compiled = results()
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", np.inf)
    assert results() == compiled


@pytest.mark.parametrize("fields", [MIXED | {"backward": True}, GQA | {"q_lens": 0, "kv_lens": 0}])
def test_the_loops_may_be_compiled_in_the_middle_of_a_search(fields, monkeypatch):
    compile_splitter()
    template = make_template(fields)
    tilings = as_candidates([template.complete({"cores": cores}) for cores in (5, 6)])
    expected = make_template(fields).batch_time_us(tilings, template.constants)
    with monkeypatch.context() as patch:
        patch.setattr(runner, "PATIENCE_SECONDS", np.inf)
        template.batch_time_us(tilings[:1], template.constants)
    assert template.batch_time_us(tilings, template.constants).tolist() == expected.tolist()


def test_a_neighbours_tiles_are_split_anew_on_all_cores():
    given = {"m_base_size": 128, "s2_base_size": 768, "cores": 7, "policy": 0, "fd_slice": 4}
    assert make_template(MIXED).adapt(given) == (128, 768, 24, 2, 8)


def test_replaying_a_million_tokens_neither_splits_nor_imports_numba():
    template = make_template(MILLION)
    launch = template.launch(template.complete({"m_base_size": 128, "policy": 2}))
    code = (
        "import pickle, sys; from tilefwk.kinds.registry import template_for\n"
        "from tilefwk.kinds.target import Target; from tilefwk.split import policies\n"
        "op, chip, launch = pickle.load(sys.stdin.buffer); policies.make_plan = None\n"
        "template = template_for(op, Target(chip))\n"
        "print(template.faults(launch), template.simulate(launch).time_us, 'numba' in sys.modules)"
    )
    given = pickle.dumps((template.op, template.chip, launch))
    done = subprocess.run([sys.executable, "-c", code], input=given, capture_output=True)
    assert done.stdout.decode().split() == ["[]", str(template.simulate(launch).time_us), "False"]
