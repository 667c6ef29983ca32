import pytest

from tilefwk.serving.lookup import _caches


@pytest.fixture(autouse=True)
def _close_caches():
    """A server keeps its cache open for good, which would outlive this test's store."""
    yield
    for cache in list(_caches.values()):
        cache.close()
