"""Runs a plan on a GPU, on the caller's current stream, in memory from the caller's library.

Nothing here waits for the GPU, so a call can be captured in a CUDA graph, even the first one.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import ArgumentError
from ..hardware.architectures import architecture
from . import driver, faults, workspace
from .arguments import Arguments, checked_scalar, clashes
from .arrays import Array
from .device import Constant, Device, device
from .libraries import gpu_library, leader, like
from .memo import Recent, Variation
from .packing import Request, packer
from .plan import Plan
from .schedule import Buffer, Launch, Run, Schedule, Scheduler, View, buffers_of


def as_returned(results: Sequence[Any]) -> Any:
    """One result as itself, several as a tuple, and none as None."""
    return tuple(results) if len(results) > 1 else next(iter(results), None)


class Launcher:
    """What a plan keeps between its calls."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._scheduler = Scheduler(plan)
        self._layouts = Recent[_Layout]()
        self._constants: dict[tuple[Device, int], Constant] = {}
        self._uploading = threading.Lock()

    def schedule(self, arguments: Arguments) -> Schedule:
        """What the call would do. For CPU arrays, that is on the usual card of the plan's architecture."""
        target = architecture(self.plan.arch) if arguments.device is None else device(arguments.device)
        return self._scheduler.schedule(arguments, target.processors)

    def launches(self, arguments: Arguments) -> list[Launch]:
        return [action.launch() for action in self.schedule(arguments).actions if isinstance(action, Run)]

    def bind(self, arguments: Arguments) -> "GpuCall":
        first = leader(arguments.arrays)
        assert first is not None and first.device is not None
        key = (first.library, self._scheduler.geometry(arguments))
        layout = self._layouts.get(key)
        if layout is None:
            gpu = device(first.device)
            gpu.require(self.plan.arch)
            with gpu.current():
                layout = self._layouts.keep(key, _Layout(self, gpu, first, arguments))
        values = [value.address if isinstance(value, Array) else value for value in arguments.values]
        reusable = not layout.returns_argument and all(x.library != "dlpack" for x in arguments.arrays)
        return GpuCall(layout, layout.completed(values), None if reusable else arguments)

    def constant(self, gpu: Device, index: int) -> Constant:
        with self._uploading:
            if (gpu, index) not in self._constants:
                self._constants[gpu, index] = Constant(gpu, self.plan.constants[index])
            return self._constants[gpu, index]


class _Layout:
    """A schedule made ready for one device and one library: its kernels loaded, and its memory arranged."""

    def __init__(self, launcher: Launcher, gpu: Device, first: Array, arguments: Arguments) -> None:
        schedule, self.parameters = launcher.schedule(arguments), launcher.plan.parameters
        self.passed, self.clashes = launcher._scheduler.passed, clashes(launcher.plan, arguments.values)
        self.device, self.library, self.results = gpu, gpu_library(first), schedule.results
        self.deferred = schedule.deferred
        self.is_current, self.stream = gpu.is_current, self.library.stream
        actions = [action for action in schedule.actions if isinstance(action, Run) or action.buffer.bytes]
        self.packers = [packer(gpu, action) for action in actions]
        used = {buffer for action in actions for buffer in buffers_of(action)}
        returned = dict.fromkeys(result.buffer for result in self.results if isinstance(result, View))
        self.inputs = {x: x.argument for x in (*used, *returned) if x.argument is not None}
        self.constants = {x: launcher.constant(gpu, x.constant) for x in used if x.constant is not None}
        self.outputs = [buffer for buffer in returned if buffer not in self.inputs]
        self.offsets, size = workspace.place(actions, used - {*self.inputs, *self.constants, *self.outputs})
        self.allocators: list[Callable[[], Any]] = [
            self.library.allocator(x.shape, x.format) for x in self.outputs
        ]
        if self.offsets:
            self.allocators.append(self.library.allocator((size,), "ui8"))
        self.returns_argument = len(self.outputs) < len(returned)
        self.returns_outputs = list(self.results) == [buffer.whole() for buffer in self.outputs]

    def completed(self, values: list[Any]) -> list[Any]:
        """Each argument's address or scalar, to which this adds the deferred scalars."""
        for step in self.deferred:
            values.append(step.evaluate(values))
        return values

    def pack(self, values: Sequence[Any], stream: int, allocated: Sequence[int]) -> list[Request]:
        addresses: dict[Buffer, int] = {buffer: values[position] for buffer, position in self.inputs.items()}
        addresses.update(zip(self.outputs, allocated))
        for buffer, constant in self.constants.items():
            addresses[buffer] = constant.address
        for buffer, offset in self.offsets.items():
            addresses[buffer] = allocated[-1] + offset
        return [pack(addresses, values, stream) for pack in self.packers]

    def protect_constants(self, stream: int) -> None:
        """A CUDA graph may outlive the program, and must still find the constants."""
        if driver.is_capturing(stream):
            for constant in self.constants.values():
                constant.keep_for_good()


class GpuCall:
    """A call with checked arguments. Calling it is the hot path: each line costs a share of a microsecond."""

    def __init__(self, layout: _Layout, values: list[Any], arguments: Arguments | None = None) -> None:
        """`values` are the layout's `completed` ones. `arguments` are for results that need them."""
        self._layout, self._values, self._arguments = layout, values, arguments
        self.reusable = arguments is None
        self._requests: Recent[list[Request]] = Recent()

    def varying(self, places: Sequence[int | None], first: Sequence[Any]) -> tuple[Variation, set[int]]:
        layout, parameters = self._layout, self._layout.parameters
        known = [(n, place) for n, place in enumerate(places) if place is not None]
        arrays = [(n, place) for n, place in known if parameters[n].shape is not None]
        scalars = [(n, place) for n, place in known if layout.passed[n]]
        before = self._values

        def variation(given: Sequence[Any]) -> GpuCall | None:
            values = before.copy()
            for n, place in arrays:
                values[n] = given[place]
            for output, other, distances in layout.clashes:
                if values[output] - values[other] in distances:
                    return None
            for n, place in scalars:
                if given[place] != first[place]:
                    del values[len(parameters) :]  # The deferred scalars may depend on it.
                    try:
                        values[n] = checked_scalar(parameters[n], given[place])
                    except ArgumentError:
                        return None
            return GpuCall(layout, values if len(values) == len(before) else layout.completed(values))

        return variation, {place for _, place in (*arrays, *scalars)}

    def __call__(self) -> Any:
        layout = self._layout
        if not layout.is_current():
            with layout.device.current():
                return self()
        if faults.PAGES:
            faults.raise_pending()
        key = stream = layout.stream()
        arrays = allocated = ()
        if layout.allocators:
            arrays = [allocate() for allocate in layout.allocators]
            allocated = tuple(map(layout.library.address, arrays))
            key = (stream, allocated)
        requests = self._requests.get(key)
        if requests is None:
            requests = self._requests.keep(key, layout.pack(self._values, stream, allocated))
        if layout.constants:
            layout.protect_constants(stream)
        for request in requests:
            if status := request.function(*request.arguments):
                faults.raise_pending()  # A watchdog's report says more than the dead context does.
                raise driver.failure(request.description, status)
        return self._results(arrays) if layout.results else None

    def _results(self, arrays: Sequence[Any]) -> Any:
        layout = self._layout
        if layout.returns_outputs and self.reusable:
            return as_returned(arrays[: len(layout.outputs)])
        bases, first = dict(zip(layout.outputs, arrays)), None
        if self._arguments is not None:
            values: list[Any] = self._arguments.values
            bases |= {buffer: values[position].value for buffer, position in layout.inputs.items()}
            first = leader(self._arguments.arrays)
        results: list[Any] = []
        for result in layout.results:
            if not isinstance(result, View):
                results.append(like(result, first))
            elif result == result.buffer.whole():
                base = bases[result.buffer]
                results.append(base if result.buffer in layout.inputs else like(base, first))
            else:
                results.append(like(layout.library.view(bases[result.buffer], *result[1:]), first))
        return as_returned(results)
