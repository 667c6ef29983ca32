import tempfile

import pytest


@pytest.fixture(autouse=True)
def own_device_lock(request, tmp_path, monkeypatch):
    """The lock is in the temporary folder, so no test waits for a real measurement."""
    if "database_url" in request.fixturenames:
        request.getfixturevalue("database_url")  # PostgreSQL's own user cannot enter tmp_path
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
