"""A serve script's findings are on the first screen of the dashboard and of the HTML file."""

from playwright.sync_api import expect

from support.browser import visit
from support.cli import run
from support.scripts import write_script, write_traffic


def test_the_missing_graph_and_its_cure_need_no_scrolling(browser, tmp_path):
    script = write_script(tmp_path, "-tp 4 --max-num-seqs 12")
    words = (script, "--traffic", write_traffic(tmp_path, [(150, 3)] * 12))
    run("tune", *words, "--direct", "--trials=0")
    run("report", *words, "-o", file := tmp_path / "report.html")
    with visit(browser, "/") as page:
        for show in (page.reload, lambda: page.goto("/runs/1"), lambda: page.set_content(file.read_text())):
            show()
            page.screenshot(path=f"/tmp/script-work/s{id(show)%1000}.png")
            for text in ("9 to 12 requests have no graph", "--cudagraph-capture-sizes 1 2 4 8 12"):
                expect(page.get_by_text(text).first).to_be_in_viewport(timeout=5000)
