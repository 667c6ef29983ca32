"""A serve script's findings are on the first screen of the dashboard and of the HTML file."""

from playwright.sync_api import expect

from support.browser import visit
from support.cli import run
from support.scripts import write_script, write_traffic


def assert_on_first_screen(page):
    for text in ("9 to 12 requests have no graph", "--cudagraph-capture-sizes 1 2 4 8 12"):
        expect(page.get_by_text(text).first).to_be_in_viewport()


def test_the_missing_graph_and_its_cure_need_no_scrolling(browser, tmp_path):
    script = write_script(tmp_path, "-tp 4 --max-num-seqs 12")
    words = (script, "--traffic", write_traffic(tmp_path, [(150, 3)] * 12))
    run("tune", *words, "--direct", "--trials=0")
    run("report", *words, "-o", file := tmp_path / "report.html")
    with visit(browser, "/") as page:
        assert_on_first_screen(page)
        page.goto("/runs/1")
        assert_on_first_screen(page)
    with browser.new_page() as page:
        page.goto(file.as_uri())
        assert_on_first_screen(page)
