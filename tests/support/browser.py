"""The dashboard in headless Chromium. A visit fails on a console error or a foreign request."""

from contextlib import contextmanager

from playwright.sync_api import expect

from support.dashboard import served

OFFLINE = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
_PATIENCE_MILLISECONDS = 90_000
expect.set_options(timeout=_PATIENCE_MILLISECONDS)


@contextmanager
def visit(browser, path, access=None, expected_errors=(), **options):
    """The window is 1280 px wide."""
    errors, requests = [], []
    with served(access=access) as origin, browser.new_page(base_url=origin, **options) as page:
        page.set_default_timeout(_PATIENCE_MILLISECONDS)
        page.on("console", lambda m: m.type in ("error", "warning") and errors.append(m.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", lambda dialog: (errors.append("a dialog"), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path)
        yield page
    assert [each for each in errors if not any(part in each for part in expected_errors)] == []
    assert [each for each in requests if not each.startswith((f"{origin}/", "data:"))] == []
