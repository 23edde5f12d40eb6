"""Set-up for every test: a cache of the run's own, and skipping what needs a GPU."""

import functools
import gc
import os
import re

import pytest

from warploom.errors import WarploomError
from warploom.hardware.architectures import DEFAULT_ARCHITECTURE, best_for
from warploom.runtime.device import card_architecture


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
    return None if best_for(divmod(int(capability), 10)) else f"this one has compute capability {capability}"


def pytest_configure(config):
    """Make subprocesses import this checkout, as the `pythonpath` setting does for this process."""
    paths = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU, and {reason}"))


def pytest_collection_finish():
    """Spare the cycle collector from scanning every imported module again and again."""
    gc.freeze()
    gc.set_threshold(200_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Programs are compiled for the card. On any but a Hopper, a `gpu` test that asks for more is skipped."""
    try:
        return (yield)
    except WarploomError as error:
        asks_more = re.search(r"sm_\w+ has no |has compute capability|and a block has \d", str(error))
        if asks_more and item.get_closest_marker("gpu") and card_architecture() != DEFAULT_ARCHITECTURE:
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """No test reads or fills the user's own cache of compiled programs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
