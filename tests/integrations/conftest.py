import tempfile

import pytest

from support.npu import StandIn, forking_harness
from tilefwk.tuning.device import installation, settings


@pytest.fixture
def npu_in_new_processes(tmp_path, monkeypatch):
    """The harness starts as it does for a user, and so imports torch for every run."""
    pytest.importorskip("torch")
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # the devices' locks are there
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return StandIn(tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def harness_command(tmp_path_factory):
    pytest.importorskip("torch")
    with forking_harness(tmp_path_factory.mktemp("harness")) as command:
        yield command


@pytest.fixture
def npu(npu_in_new_processes, harness_command, monkeypatch):
    for module in (installation, settings):
        monkeypatch.setattr(module, "HARNESS", harness_command)
    return npu_in_new_processes
