"""What the page of each sort of kernel holds."""

import pytest

import tilefwk
from support.cli import ADD, MATMUL, write_ops
from support.dashboard import FORMULA_NAME, MARKUP_NAME, client_of, tune
from support.stores import sql
from tilefwk.base.hardware import ARCH_A2
from tilefwk.sim.calibrations import save_calibration
from tilefwk.sim.constants import Calibration

CUSTOM = {
    "kind": "custom",
    "name": "own kernel",
    "source": "v1",
    "parameters": {"tile": [8, 16, 32]},
    "default": {"tile": 8},
}


def shown(client, kernel):
    """The kernel's JSON and its page."""
    page = client.get(f"/kernels/{kernel.hash}")
    assert page.status_code == 200
    return client.get(f"/api/kernels/{kernel.hash}").json(), page.text


def end_us(bars):
    return max(bar["start_us"] + bar["busy_us"] for bar in bars)


@pytest.mark.parametrize("name", [MARKUP_NAME, FORMULA_NAME, "attention"])
def test_figures_and_timelines_agree_with_the_tune(tuned, name):
    reported = tuned.kernels[name]
    kernel, page = shown(tuned.client, reported)
    explanation = kernel["explanation"]
    assert explanation["chosen"]["tiling"] == reported.tiling
    assert explanation["is_tie"] == reported.is_tie == (">tie<" in page)
    assert end_us(kernel["timelines"]["tuned"]) == pytest.approx(reported.time_us, rel=0.02)
    assert end_us(kernel["timelines"]["default"]) == pytest.approx(reported.default_us, rel=0.02)
    assert (kernel["landscape"] is not None) == (reported.kind == "vector")


def test_a_point_of_the_landscape_is_the_estimate_under_those_flags(tuned, tmp_path):
    landscape = shown(tuned.client, tuned.kernels[MARKUP_NAME])[0]["landscape"]
    workload, estimates_us = tilefwk.load(write_ops(tmp_path, [ADD])), []
    for row, column in [(0, -1), (-1, 0), (3, 2)]:
        settings = {
            "att_enable_multicore_ub_tradeoff": True,
            "att_ub_threshold": landscape["ub_thresholds"][row],
            "att_corenum_threshold": landscape["corenum_thresholds"][column],
        }
        estimates_us.append(tilefwk.estimate(workload, settings=settings).time_us)
        assert landscape["time_us"][row][column] == estimates_us[-1]
    assert len(set(estimates_us)) > 1


def test_a_graph_and_its_kernels_link_to_each_other(tuned):
    graph = tuned.kernels["graph"]
    kernel, page = shown(tuned.client, graph)
    assert kernel["row"]["gain_range"] == list(graph.gain_range)
    assert len(graph.children) == 2
    for child in graph.children:
        assert f'href="/kernels/{child.hash}?run=1"' in page
        assert f'href="/kernels/{graph.hash}"' in shown(tuned.client, child)[1]


def test_a_pinned_kernel_shows_what_its_run_reported(tuned):
    kernel, page = shown(tuned.client, tuned.kernels["pinned"])
    assert (kernel["row"]["state"], kernel["row"]["tiling"]["cores"]) == ("absent", 2)
    assert "what run #1 reported" in page


def test_an_entry_is_simulated_under_its_own_calibration_or_not_at_all(tmp_path):
    slow_start = Calibration("bench", ARCH_A2, {"matmul": {"launch_us": 90.0}})
    file = save_calibration(slow_start)
    (reported,) = tune(tmp_path, [MATMUL], calibration="bench").kernels
    kernel, page = shown(client_of(), reported)
    assert kernel["explanation"]["chosen"]["time_us"] == reported.time_us > 90
    assert "calibration bench" in page
    file.unlink()
    kernel, page = shown(client_of(), reported)
    assert (kernel["row"]["state"], kernel["row"]["time_us"]) == ("stale", reported.time_us)
    assert "chart-timeline" not in page
    assert "chart-history" in page


@pytest.mark.parametrize(("op", "has_model"), [(CUSTOM, False), (ADD, True)])
def test_measured_kernels_show_their_runs(tmp_path, op, has_model):
    def device_us(request):
        return 800 / request["tiling"].get("tile", 8)

    (reported,) = tune(tmp_path, [op], measure=device_us, toolchain="cann-9").kernels
    kernel, page = shown(client_of(), reported)
    assert (kernel["row"]["timing"], kernel["row"]["default_us"]) == ("measured", 100)
    assert 100 in [each["samples_us"][0] for each in kernel["measurements"]]
    assert "toolchain cann-9" in page
    assert ("chart-timeline" in page) == ("simulated" in page) == has_model
    assert client_of().get("/runs/1").status_code == 200


def test_a_damaged_entry_is_marked_and_spoils_no_other(tuned):
    damaged = tuned.kernels["attention"]
    damage = "blob = x'00', time_us = 'text', default_us = 9e999, updated_at = 'text'"
    sql(tuned.url, f"UPDATE tilefwk_entries SET {damage} WHERE hash = :hash", hash=damaged.hash)
    sql(tuned.url, "UPDATE tilefwk_searches SET trials = '[{'")
    assert "This entry is damaged" in shown(tuned.client, damaged)[1]
    rows = tuned.client.get("/api/entries").json()["rows"]
    assert [row["name"] for row in rows if row["state"] != "current"] == ["attention"]
    assert "chart-timeline" in shown(tuned.client, tuned.kernels[MARKUP_NAME])[1]
    for path in ("/", "/entries", "/entries.csv", "/runs/1", "/metrics", "/healthz"):
        assert tuned.client.get(path).status_code == 200
