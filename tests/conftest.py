import os

import pytest
from hypothesis import HealthCheck, settings

from support.postgres import new_database, throwaway_postgres

# Before anything imports Prefect, whose analytics start at import.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}  # idle threads spin
for variable in (
    *("TILEFWK_DB", "TILEFWK_CALIBRATION", "TILEFWK_TOOLCHAIN", "TILEFWK_DASHBOARD_TOKEN"),
    *("PREFECT_API_URL", "AUTOFUSE_FLAGS", "AUTOFUSE_DFX_FLAGS"),
    "COLUMNS",  # readline sets it inside pytest, and reports would wrap to it
):
    os.environ.pop(variable, None)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has a TILEFWK_HOME of its own."""
    folder = tmp_path / "home"
    monkeypatch.setenv("TILEFWK_HOME", str(folder))
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("TILEFWK_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure here: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def postgres_server():
    with throwaway_postgres() as url:
        yield url


@pytest.fixture
def postgres_url(postgres_server):
    return new_database(postgres_server)


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path, monkeypatch):
    """An empty database of each kind, also named in TILEFWK_DB."""
    is_sqlite = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/store.db" if is_sqlite else request.getfixturevalue("postgres_url")
    monkeypatch.setenv("TILEFWK_DB", url)
    return url
