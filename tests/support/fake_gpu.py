"""A fake GPU for tests: it installs the fake driver, and does what an array library would do with it."""

import gc
import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

from warploom.runtime import device, driver, faults, graphs, streams
from warploom.runtime.memo import Recent

from .fake_cupy import fake_cupy
from .fake_driver import FakeDriver


def forget_prepared_calls():
    """Kernels outlive a test, and their prepared calls hold the handles of the driver that loaded them."""
    kinds = {Recent, *Recent.__subclasses__()}
    for cache in gc.get_referrers(*kinds):
        if type(cache) in kinds:
            cache.clear()


class FakeGpu(FakeDriver):
    @contextmanager
    def installed(self, patch, watching=False):
        """Only a process of its own may be `watching` for failed checks, since that lasts until it exits."""
        if device._DEVICES:
            forget_prepared_calls()
        if not watching:
            patch.setattr(faults, "_start_watching", lambda: None)
        patch.setattr(driver, "is_started", lambda: True)
        patch.setitem(sys.modules, "cupy", fake_cupy(self))
        patch.setattr(driver, "library", lambda: self.library)
        for module, name, empty in [
            (device, "_DEVICES", {}),
            (faults, "PAGES", []),
            (faults, "_addresses", {}),
            (streams, "_graphs", {}),
        ]:
            patch.setattr(module, name, empty)
        try:
            yield self
        finally:
            for finalizer in self.finalizers():
                finalizer.detach()
            if device._DEVICES:
                forget_prepared_calls()
        assert not self.crashes, self.crashes

    def finalizers(self):
        """Constants and graphs that are still alive must not be handed to another driver to free."""
        kinds = device.DeviceConstant, graphs.LaunchGraph
        any_made = self.uploads or self.graph_launches or self.graph_status
        return [x._finalizer for x in gc.get_objects() if type(x) in kinds] if any_made else []

    @contextmanager
    def stream(self):
        before, self.thread.stream = self.thread.stream, self.handle("stream")
        yield self.thread.stream
        self.thread.stream = before

    @contextmanager
    def capture(self):
        """Gives a function that replays what was captured. The graph ends when that function does."""
        with self.stream() as stream:
            graph = self.graph = SimpleNamespace(stream=stream, work=[], destructors=[])

            def replay():
                return [work() for work in graph.work]

            weakref.finalize(replay, lambda: [destroy() for destroy in graph.destructors])
            yield replay
            self.graph = None

    @contextmanager
    def green_context(self, number=0):
        """Another context of a GPU, which shares the kernels of its primary one."""
        self.thread.contexts.append(self.handle(number))
        yield self.thread.contexts[-1]
        self.thread.contexts.pop()
