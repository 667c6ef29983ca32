from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def shared(relative):
    """A file of the reference folder beside the checkout; skips the test where there is none."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs the reference file ../shared/{relative}")
    return path
