"""A server's profile: several ranks, and steps without ids."""

import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilefwk
from support.cli import run, run_json
from support.profiles import step
from support.reference import shared
from support.server_profiles import COLLECTIVE, forward, rows_of, saved, saved_ranks
from tilefwk.base.errors import InputError
from tilefwk.kinds.attention.order.reach import ServedAttention
from tilefwk.workload import load

SOC = ("--soc", "910B3")


def case(name):
    return shared(f"cases/serving/{name}")


def phases(path):
    return {each.name: each.steps for each in load(path, "A3").profile.shown.phases if each.steps}


def test_the_late_rank_is_named_and_waiting_is_not_transfer():
    explained = run_json("explain", case("two_ranks"), *SOC)
    assert explained["late_rank"] == 1
    assert [tuple(each.values()) for each in explained["ranks"]] == [
        (0, 105, 320, 0, 300),
        (1, 405, 20, 0, 0),
    ]
    saved_us = {each["topic"]: each["saves_us"] for each in explained["advice"]}
    assert explained["advice"][0]["topic"] == "late-rank"
    assert (saved_us["late-rank"], saved_us["communication"]) == (300, 20)
    shown = " ".join(run("explain", case("two_ranks"), *SOC).stdout.split())
    assert "Rank 1 computes for 405 us, against 105" in shown


@settings(max_examples=10)
@given(st.lists(st.tuples(*[st.integers(10, 500)] * 3), min_size=1, max_size=4), st.booleans())
def test_each_rank_waits_for_the_slowest_of_each_layer(tmp_path_factory, layers, is_one_file):
    def rank(number):
        launches = []
        for times in layers:
            launches += forward(layers=1, matmul_us=float(times[number]))[:1]
            launches += [
                ("HcomAllReduce", None, None, 20.0 + max(times) - times[number], COLLECTIVE)
            ]
        return rows_of(launches, Device_id=number)

    folder, ranks = tmp_path_factory.mktemp("run"), list(map(rank, range(3)))
    if is_one_file:
        path = saved(folder / "a.csv", [row for rows in zip(*ranks, strict=True) for row in rows])
    else:
        path = saved_ranks(folder, *ranks)
    waits_us = [sum(max(times) - times[at] for times in layers) for at in range(3)]
    assert [each.waiting_us for each in load(path, "A3").profile.ranks] == waits_us


def test_a_rank_that_waits_for_its_host_is_told_from_one_that_computes(tmp_path):
    ranks = rows_of(forward(all_reduce_us=220.0)), rows_of(forward(all_reduce_us=20.0), gap_us=100)
    profile = load(saved_ranks(tmp_path, *ranks), "A3").profile
    assert (profile.late_rank, "waits for its host" in profile.why_late) == (1, True)
    assert load(saved_ranks(tmp_path, ranks[0], ranks[0]), "A3").profile.late_rank is None


def test_a_tune_takes_and_advises_the_kernels_of_all_ranks(tmp_path):
    skinny = ("MatMulV3", "3072,16384;16384,40", "3072,40", 900.0, "AI_CORE")
    ranks = rows_of(forward(matmul_us=900.0)), rows_of([skinny, *forward(tokens=4)])
    report = tilefwk.tune(load(saved_ranks(tmp_path, *ranks), "910B3"), direct=True, trials=0)
    counts = {each.name.split()[-1]: each.count for each in report.kernels if each.kind == "matmul"}
    assert counts == {"8x2048x1024": 8, "8x8192x1024": 2, "3072x40x16384": 1, "4x2048x1024": 8}
    (bank,) = (each for each in report.advice if each.topic == "bank")
    assert "3072x40x16384" in bank.kernels[0].name


def test_ranks_are_known_by_name_by_the_profilers_file_or_by_device(tmp_path):
    def ranks(folder):
        return [each.rank for each in load(tmp_path / folder, "A3").profile.ranks]

    for at in (2, 10):
        saved(tmp_path / f"a/rank{at}/kernel_details.csv", step())
        saved(tmp_path / f"b/host_{at}_ascend_pt/kernel_details.csv", step())
        (tmp_path / f"b/host_{at}_ascend_pt/profiler_info_{at}.json").write_text("{}")
        saved(tmp_path / f"c/PROF_{at}/op_summary_1.csv", rows_of(forward(), Device_id=at))
        saved(tmp_path / f"d/dp{at}_pp0_tp0_rank0/kernel_details.csv", step())
        days_apart = rows_of(forward(), start_us=at * 1e11, Device_id=at)
        saved(tmp_path / f"e/PROF_{at}/op_summary_1.csv", days_apart)
    assert list(map(ranks, "abcd")) == [[2, 10], [2, 10], [2, 10], [0, 1]]
    saved(tmp_path / "a/again_rank2/kernel_details.csv", step())
    for folder in "ae":
        with pytest.raises(InputError, match="not the ranks of one run"):
            ranks(folder)


@settings(max_examples=15)
@given(st.lists(st.booleans(), min_size=2, max_size=5), st.integers(0, 3), st.integers(0, 7))
def test_whole_steps_are_found_with_drafts_and_cut_ends(tmp_path, prefills, drafts, cut):
    def whole(is_prefill):
        return forward(512 if is_prefill else 8) + forward(layers=1) * drafts

    steps = [launch for each in prefills for launch in whole(each)]
    launches = whole(False)[cut:] * bool(cut) + steps + whole(False)[:cut]
    counts = {"prefill": sum(prefills), "decode": len(prefills) - sum(prefills)}
    found = phases(saved(tmp_path / "a.csv", rows_of(launches)))
    assert found == {name: count for name, count in counts.items() if count}


def test_a_size_of_batch_keeps_only_its_own_kernels(tmp_path):
    launches = [each for size in range(1, 21) for each in forward(size, size)]
    rank = load(saved(tmp_path / "p.csv", rows_of(launches)), "910B3").profile.shown
    sizes = [each for phase in rank.phases for each in phase.by_batch.values()]
    assert (len(rank.groups), len(sizes)) == (60, 20)
    for at, size in enumerate(sizes):
        assert size.group_indices == (3 * at, 3 * at + 1, 3 * at + 2)
        assert (size.counts, size.totals_us) == ((8, 1, 1), (800, 50, 10))


def test_a_real_profile_shows_the_same_steps_without_their_ids(tmp_path):
    path = shared("data/profiles/p11_moe_mla_decode_a3_kernel_details.csv")
    with path.open(newline="") as file:
        rows = [each | {"Step Id": ""} for each in csv.DictReader(file)]
    assert phases(saved(tmp_path / "a.csv", rows)) == phases(path) == {"decode": 5}


def test_layers_are_not_taken_for_steps(tmp_path):
    assert phases(saved(tmp_path / "a.csv", rows_of(forward()[:-2]))) == {}


@pytest.mark.parametrize("name", ["op_statistic.csv", "renamed.csv", "trace_view.json"])
def test_the_profilers_other_files_are_named(tmp_path, name):
    text = '[{"ph": "X"}]' if name.endswith("json") else case("op_statistic.csv").read_text()
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"(op_statistic|trace_view) file.*kernel_details\.csv"):
        load(tmp_path / name, "A3")


@pytest.mark.parametrize(
    "cell",
    [{"Input Formats": "ND,ND"}, {"Output Formats": "NDND"}, {"Input Shapes": "512x1024;1024"}],
)
def test_a_mangled_cell_is_named_with_its_line(tmp_path, caplog, cell):
    load(saved(tmp_path / "a.csv", [*step(), step()[0] | cell]), "910B2")
    assert f"line 8: MatMulV2 is skipped, as the cell `{next(iter(cell))}`" in caplog.text


def test_a_grouped_matmuls_key_is_the_same_whatever_it_took(tmp_path):
    text, hashes = shared("cases/outside/grouped_buffer_rows.csv").read_text(), set()
    for factor in (0.1, 1, 1.02, 5):
        times = text.replace("87.500", str(87.5 * factor)).replace("79.3", str(79.3 * factor))
        (tmp_path / "a.csv").write_text(times)
        (kernel,) = tilefwk.estimate(load(tmp_path / "a.csv", "950DT_9582")).kernels
        assert kernel.bound_us <= kernel.measured_us
        hashes.add(kernel.hash)
    assert len(hashes) == 1


def advice(name, soc="910B3"):
    explained = run_json("explain", case(name), "--soc", soc)
    return explained, {each["topic"]: each for each in explained["advice"]}


def test_a_collective_that_the_ai_cpu_drives_is_communication():
    explained, topics = advice("ai_cpu_collective.csv")
    assert tuple(explained["wall_clock"].values()) == (40, 80, 0)
    assert "ai-cpu" not in topics
    assert "HCCL_OP_EXPANSION_MODE=AIV" in topics["communication"]["evidence"]


def test_the_op_with_most_time_comes_first_with_or_without_a_model(tmp_path):
    first = advice("fused_moe.csv", "910B3,clock_mhz=1650")[0]["advice"][0]
    assert "DispatchFFNCombine" in first["kernels"][0]["name"]
    paged = run_json("explain", case("hybrid_profile.csv"), *SOC)["advice"][0]
    assert (paged["topic"], paged["saves_us"]) == ("unmodelled", 1500)
    assert "--kv-lens" in paged["evidence"]


def test_one_pause_is_named_and_left_out_of_other_shares():
    _, topics = advice("one_pause.csv")
    assert "one pause of 3 s" in topics["pause"]["action"]
    assert topics["idle"]["share"] == pytest.approx(6 / 806)
    assert "in a graph already" in topics["idle"]["evidence"]


def test_a_long_gap_in_every_step_is_no_pause(tmp_path):
    path = saved(tmp_path / "a.csv", rows_of(forward() * 2, gap_us=80_000))
    assert load(path, "A3").profile.pauses_us == ()


def test_tiny_kernels_are_to_be_removed_or_fused():
    _, topics = advice("tiny_kernels.csv")
    assert topics["launches"]["saves_us"] == 12
    assert not any("Slice" in each["action"] for each in topics.values())


def test_a_weight_in_nz_is_not_to_be_stored_in_nz(tmp_path):
    run("import", case("nz_weight.csv"), *SOC, "-o", tmp_path / "w.yaml")
    for path in (case("nz_weight.csv"), tmp_path / "w.yaml"):
        found = run_json("explain", path, *SOC)["advice"]
        assert not any("NZ" in each["evidence"] for each in found)


def test_the_order_that_a_hybrids_profile_is_advised_is_one_that_the_plugin_takes():
    kv_lens = case("hybrid_kv_lens.txt").read_text()
    workload = load(case("hybrid_profile.csv"), "910B3", kv_lens=kv_lens)
    (op,) = (each for each in workload.ops if each.kind == "attention")
    heads = {name: getattr(op, name) for name in ("q_heads", "kv_heads", "head_dim", "dtype")}
    served = ServedAttention(chip=workload.chip, release="0.23", is_hybrid=True, **heads)
    assert served.why_unordered() == ""
    assert tilefwk.tune(workload, direct=True).advice[0].topic == "order"
