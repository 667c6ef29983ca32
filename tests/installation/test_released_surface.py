"""A program written against a release keeps working."""

import subprocess
import sys

from support.reference import ROOT


def test_every_released_name_flag_key_and_route_is_still_there():
    dump = [sys.executable, ROOT / "tools/dump_surface.py"]
    today = set(
        subprocess.run(dump, capture_output=True, text=True, check=True).stdout.splitlines()
    )
    releases = list((ROOT / "tests/fixtures/surfaces").iterdir())
    assert releases
    for release in releases:
        assert set(release.read_text().splitlines()) - today == set(), release.name
