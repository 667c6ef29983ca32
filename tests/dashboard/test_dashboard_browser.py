"""The pages in headless Chromium. Every test fails on a console error or a foreign request."""

from playwright.sync_api import expect

import tilefwk
from support.browser import visit
from support.cli import GRAPH, run, write_ops
from support.dashboard import FORMULA_NAME, MARKUP_NAME
from support.profiles import csv_text, step
from support.stores import made_up_entry, store
from tilefwk.dashboard.guard import Access
from tilefwk.storage.database import Database
from tilefwk.storage.runs import add_progress, recorded_run


def test_an_empty_store_says_how_to_begin(browser):
    with visit(browser, "/") as page:
        expect(page.locator(".welcome")).to_contain_text("tilefwk demo")
        for link, hint in [("Runs", "No run yet"), ("Entries", "No entry yet")]:
            page.get_by_role("link", name=link, exact=True).click()
            expect(page.locator(".empty")).to_contain_text(hint)


def test_from_the_overview_to_a_kernel_whose_name_is_markup(browser, tuned):
    with visit(browser, "/") as page:
        expect(page.locator(".stat", has_text="Hit rate")).to_contain_text("80.0%")
        expect(page.locator("#misses")).to_contain_text("never tuned")
        expect(page.locator("#chart-hit-rate .scatterlayer .point")).to_have_count(1)

        page.get_by_role("link", name="#1 tune").click()
        labels = page.locator("#chart-heaviest .ytick")
        expect(labels.filter(has_text=MARKUP_NAME[:33])).to_have_count(1)
        expect(labels.filter(has_text=FORMULA_NAME)).to_have_count(1)
        expect(page.locator("main img, #chart-heaviest a")).to_have_count(0)

        page.locator("#table").get_by_role("link", name=MARKUP_NAME).click()
        expect(page.locator("h1")).to_contain_text(MARKUP_NAME)
        for drawn in ("timeline .point", "cores .point", "history .point", "landscape image"):
            expect(page.locator(f"#chart-{drawn}").first).to_be_attached()
        expect(page.locator("#buffers")).to_contain_text("KiB")


def test_sorting_searching_and_paging_keep_each_other(browser):
    store(*(made_up_entry(n, time_us=n + 1.0, name=f"{'ab'[n % 2]}_{n}") for n in range(120)))
    with visit(browser, "/entries") as page:
        first = page.locator("tbody a").first
        page.get_by_role("link", name="Chosen µs").click()
        expect(first).to_have_text("b_119")
        page.get_by_role("searchbox").fill("a_")
        page.keyboard.press("Enter")
        expect(first).to_have_text("a_118")
        page.get_by_role("link", name="Next").click()
        expect(first).to_have_text("a_18")
        page.get_by_role("link", name="Chosen µs").click()
        expect(first).to_have_text("a_0")
        expect(page.locator(".pager")).to_contain_text("of 60")


def test_a_run_shows_its_progress_and_its_end_by_itself(browser):
    with Database() as database, visit(browser, "/runs") as page:
        with recorded_run(database, "tune", "input.yaml", "chip", {}, 8) as run_id:
            page.goto(f"/runs/{run_id}")
            expect(page.locator("#progress")).to_contain_text("0 of 8")
            with database.writing() as connection:
                add_progress(connection, run_id, kernels=3, evaluations=10)
            expect(page.locator("#progress")).to_contain_text("3 of 8")
        expect(page.locator("h1")).to_contain_text("completed")


def test_the_token_is_typed_once(browser):
    with visit(browser, "/runs", Access(token="sesame"), expected_errors=["401"]) as page:
        page.get_by_label("Token").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("Runs")
        assert "sesame" not in page.url
        page.get_by_role("link", name="Entries").click()
        expect(page.locator("h1")).to_have_text("Entries")


def test_the_report_is_one_file_that_opens_offline_and_keeps_names_as_text(browser, tmp_path):
    name = '<img src=x onerror="alert(1)">'
    skinny = {"kind": "matmul", "dtype": "fp16", "m": 3072, "n": 40, "k": 16384, "l2": "warm"}
    custom = {"kind": "custom", "name": "own", "parameters": {"block": [1, 2]}}
    path = write_ops(tmp_path, [skinny | {"name": name}, GRAPH, custom], "910B3")
    tilefwk.tune(tilefwk.load(path), direct=True)
    (tmp_path / "profile.csv").write_text(csv_text(step()))
    run("report", path, "-o", tmp_path / "tuned.html")
    run("report", tmp_path / "profile.csv", "--soc", "910B2", "-o", tmp_path / "profile.html")
    requests, errors = [], []
    with browser.new_page() as page:
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto((tmp_path / "tuned.html").as_uri())
        assert page.inner_text("#kernel-0 .name").splitlines()[0] == name
        assert "--format bank" in page.inner_text("#route-bank")
        assert page.locator("#roofline circle").count() == 2
        assert page.locator("img, script").count() == 0
        page.goto((tmp_path / "profile.html").as_uri())
        assert "Exposed communication" in page.inner_text("#split")
        assert "at most" in page.inner_text("#advice li >> nth=0")
    assert (len(requests), errors) == (2, [])
