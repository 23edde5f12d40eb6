"""Set-up for every test: a cache of the run's own, and skipping what needs a GPU."""

import functools

import pytest


@functools.cache
def why_no_gpu():
    """Why the tests marked `gpu` can't run here, or None if they can."""
    try:
        import cupy
    except ImportError:
        return "CuPy is not installed (extras cuda12 and cuda13)"
    try:
        capability = cupy.cuda.Device().compute_capability
    except Exception as error:
        return f"CuPy finds none: {error}"
    return None if capability == "90" else f"this one has compute capability {capability}"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=f"needs a Hopper GPU, and {reason}"))


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """No test reads or fills the user's own cache of compiled programs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
