"""Runs a plan on a GPU.

It uses the caller's current stream, and the allocator of the caller's array library.

Only a call on DLPack arrays waits for the GPU. Any call can be captured in a CUDA graph, even the first one.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_void_p
from operator import itemgetter
from typing import Any

from ..errors import ArgumentError
from ..hardware.architectures import architecture
from . import driver, faults, streams, workspace
from .arguments import CheckedArguments, check_tensor, checked_scalar, clashes
from .arrays import Array, library_of
from .device import Device, DeviceConstant, device
from .libraries import CuPy, gpu_library, leader, like
from .memo import Recent, Remembered
from .packing import DriverCall, packer
from .plan import CompiledPlan, Parameter
from .schedule import (
    Action,
    BufferView,
    DeviceBuffer,
    KernelLaunch,
    LaunchSequence,
    Run,
    Scheduler,
    buffers_of,
)
from .tensors import drops_gradient, forward_mode, version_bumper


def as_returned(results: Sequence[Any]) -> Any:
    """Return a single result as it is, several results as a tuple, and no results as None."""
    return tuple(results) if len(results) > 1 else next(iter(results), None)


class Launcher:
    """Launches one plan, and caches what its calls share."""

    def __init__(self, plan: CompiledPlan) -> None:
        self.plan = plan
        self._scheduler = Scheduler(plan)
        self._prepared_schedules = Recent[_PreparedSchedule]()
        self._constants: dict[tuple[Device, int], DeviceConstant] = {}
        self._uploading = threading.Lock()

    def schedule(self, arguments: CheckedArguments) -> LaunchSequence:
        """Return the call's schedule. For CPU arrays, assume the typical GPU of the plan's architecture."""
        return self._scheduled(arguments)[1]

    def _scheduled(self, arguments: CheckedArguments) -> tuple[Scheduler, LaunchSequence]:
        """Compile the variants that the call needs. Return its schedule, and the scheduler that made it."""
        target = architecture(self.plan.arch) if arguments.device is None else device(arguments.device)
        scheduler = self._scheduler
        while not all((schedule := scheduler.schedule(arguments, target.processors)).reached.values()):
            assert self.plan.variants is not None
            scheduler = self._scheduler = Scheduler(self.plan.variants.including(schedule.reached))
        return scheduler, schedule

    def launches(self, arguments: CheckedArguments) -> list[KernelLaunch]:
        return [action.launch() for action in self.schedule(arguments).actions if isinstance(action, Run)]

    def bind(self, arguments: CheckedArguments) -> "GpuCall":
        first = leader(arguments.arrays)
        assert first is not None and first.device is not None
        libraries = [x.library for x in arguments.arrays]
        prepared = self._prepared_schedules.get((*libraries, self._scheduler.geometry(arguments)))
        if prepared is None:
            gpu = device(first.device)
            gpu.require(self.plan.arch)
            with faults.explained(), gpu.current():
                prepared = _PreparedSchedule(self, gpu, first, arguments)
            self._prepared_schedules.keep((*libraries, prepared.geometry), prepared)
        values = [value.address if isinstance(value, Array) else value for value in arguments.values]
        given = [value.value if isinstance(value, Array) else value for value in arguments.values]
        reusable = not (prepared.returns_argument or prepared.producers)
        call = GpuCall(
            prepared,
            prepared.completed(values),
            prepared.tensors(range(len(given))),
            None if reusable else arguments,
        )
        call.verify(given)
        return call.bound(given)

    def constant(self, gpu: Device, index: int) -> DeviceConstant:
        with self._uploading:
            if (gpu, index) not in self._constants:
                self._constants[gpu, index] = DeviceConstant(gpu, self.plan.constants[index])
            return self._constants[gpu, index]


class _Tensors:
    """Locates the torch tensors among the values that are passed to a call."""

    def __init__(self, places: Sequence[tuple[int, int, int]], parameters: Sequence[Parameter]) -> None:
        """Each entry is a tensor's position as a program argument, its index among the values, and its byte
        span.
        """
        self.places = places
        written = [place for position, place, _ in places if parameters[position].written]
        one = slice(written[0], written[0] + 1) if len(written) == 1 else None
        self.written = (itemgetter(one) if one else itemgetter(*written)) if written else None
        self.forward_mode, self.bump_versions = forward_mode(), version_bumper()


class _PreparedSchedule:
    """A schedule prepared for one device and set of array libraries, with its kernels loaded."""

    def __init__(self, launcher: Launcher, gpu: Device, first: Array, arguments: CheckedArguments) -> None:
        (scheduler, schedule), self.parameters = launcher._scheduled(arguments), launcher.plan.parameters
        self.geometry = scheduler.geometry(arguments)
        self.passed, self.clashes = scheduler.passed, clashes(launcher.plan, arguments.values)
        self.device, self.library, self.results = gpu, gpu_library(first), schedule.results
        self.plan, self.deferred = launcher.plan, schedule.deferred
        self.reaches = arguments.tensors()
        libraries = {x.library for x in arguments.arrays}
        self.producers = "dlpack" in libraries
        self.other_stream = CuPy().stream if {"torch", "cupy"} <= libraries else self.library.stream
        self.is_mixed = self.producers or len(libraries) > 1
        self.only_torch = libraries == {"torch"}
        self.is_current, self.stream = gpu.is_current, self.library.stream
        actions = [action for action in schedule.actions if isinstance(action, Run) or action.buffer.bytes]
        self.packers = [packer(gpu, action) for action in actions]
        self._place_buffers(launcher, actions)

    def _place_buffers(self, launcher: Launcher, actions: Sequence[Action]) -> None:
        """Sort the buffers into inputs, constants, outputs and temporaries, and plan their allocation."""
        used = {buffer for action in actions for buffer in buffers_of(action)}
        returned = dict.fromkeys(result.buffer for result in self.results if isinstance(result, BufferView))
        self.inputs = {x: x.argument for x in (*used, *returned) if x.argument is not None}
        self.constants = {
            x: launcher.constant(self.device, x.constant) for x in used if x.constant is not None
        }
        self.needs_keeping_for_graphs = bool(self.constants) or not self.only_torch
        self.outputs = [buffer for buffer in returned if buffer not in self.inputs]
        self.offsets, size = workspace.place(actions, used - {*self.inputs, *self.constants, *self.outputs})
        self.allocators: list[Callable[[], Any]] = [
            self.library.allocator(x.shape, x.format) for x in self.outputs
        ]
        if self.offsets:
            self.allocators.append(self.library.allocator((size,), "ui8"))
        self.returns_argument = len(self.outputs) < len(returned)
        self.returns_outputs = list(self.results) == [buffer.whole() for buffer in self.outputs]

    def tensors(self, places: Sequence[int | None]) -> _Tensors | None:
        """`places` gives the index of each program argument among the call's values, or None."""
        known = [
            (n, place, self.reaches[n])
            for n, place in enumerate(places)
            if place is not None and n in self.reaches
        ]
        return _Tensors(known, self.parameters) if known else None

    def completed(self, values: list[Any]) -> list[Any]:
        """Append the deferred scalars to `values`, which holds each argument's address or scalar value."""
        for step in self.deferred:
            values.append(step.evaluate(values))
        return values

    def pack(self, values: Sequence[Any], stream: int, allocated: Sequence[int]) -> list[DriverCall]:
        addresses: dict[DeviceBuffer, int] = {
            buffer: values[position] for buffer, position in self.inputs.items()
        }
        addresses.update(zip(self.outputs, allocated))
        for buffer, constant in self.constants.items():
            addresses[buffer] = constant.address
        for buffer, offset in self.offsets.items():
            addresses[buffer] = allocated[-1] + offset
        return [pack(addresses, values, stream) for pack in self.packers]

    def keep_for_graph(self, stream: int, memory: object) -> None:
        """Keep memory alive for a CUDA graph, which may outlive the program and the arrays.

        Only torch does this itself, by giving each graph its own memory pool.
        """
        for constant in self.constants.values():
            constant.keep_for_good()
        if not self.only_torch:
            streams.keep_for_graph(stream, memory)


class GpuCall:
    """A call with checked arguments. `__call__` is the hot path, where every line adds to the launch time."""

    def __init__(
        self,
        prepared: _PreparedSchedule,
        values: list[Any],
        tensors: _Tensors | None,
        arguments: CheckedArguments | None = None,
    ) -> None:
        """`values` come from `prepared.completed`.

        A call that keeps its `arguments` cannot be reused for others.
        """
        self._prepared, self._values, self._tensors, self._arguments = prepared, values, tensors, arguments
        self._requests: Recent[list[DriverCall]] = Recent()
        # The tensors whose new addresses have not been checked.
        self._moved: Sequence[tuple[int, int, int]] = ()
        self._own_stream: int | None = None

    def bound(self, given: Sequence[Any]) -> "GpuCall":
        return _BoundCall(self, given)

    def verify(self, given: Sequence[Any], places: Sequence[tuple[int, int, int]] = ()) -> None:
        """Run the checks that a fingerprint does not cover, on the tensors at `places` or else on all."""
        for position, place, reach in places or (self._tensors.places if self._tensors else ()):
            check_tensor(self._prepared.plan, position, given[place], reach)

    def remembered(self, places: Sequence[int | None], first: Sequence[Any]) -> Remembered | None:
        prepared, parameters, before = self._prepared, self._prepared.parameters, self._values
        known = {n: place for n, place in enumerate(places) if place is not None}
        if self._arguments is not None or any(parameters[n].written for n in prepared.reaches.keys() - known):
            return None
        arrays = [(n, place) for n, place in known.items() if parameters[n].shape is not None]
        scalars = [(n, place) for n, place in known.items() if prepared.passed[n]]
        tensors = prepared.tensors(places)

        def variation(given: Sequence[Any]) -> GpuCall | None:
            values = before.copy()
            for n, place in arrays:
                values[n] = given[place]
            for output, other, distances in prepared.clashes:
                if values[output] - values[other] in distances:
                    return None
            for n, place in scalars:
                if given[place] != first[place]:
                    del values[len(parameters) :]  # The deferred scalars may depend on it.
                    try:
                        values[n] = checked_scalar(parameters[n], given[place])
                    except ArgumentError:
                        return None
            call = GpuCall(
                prepared, values if len(values) == len(before) else prepared.completed(values), tensors
            )
            if tensors:  # Freeing or shrinking a tensor's storage gives it another address.
                call._moved = [x for x in tensors.places if given[x[1]] != first[x[1]]]
            return call

        free = {place for _, place in (*arrays, *scalars)}
        return Remembered(GpuCall(prepared, before, tensors), variation, free)

    def __call__(
        self, given: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None, stream: int | None = None
    ) -> Any:
        prepared, tensors = self._prepared, self._tensors
        if not prepared.is_current():
            with prepared.device.current():
                return self(given, keywords)
        if faults.PAGES:
            faults.raise_pending()
        if keywords:
            given = (*given, *keywords.values())
        if stream is None:
            stream = prepared.stream()
            if prepared.is_mixed:
                return self._call_with_mixed_libraries(given, stream)
        if tensors and (self._moved or tensors.forward_mode._current_level >= 0):
            self._verify_again(given, tensors)
        key, arrays, allocated = stream, (), ()
        if prepared.allocators:
            arrays = [allocate() for allocate in prepared.allocators]
            allocated = tuple(map(prepared.library.address, arrays))
            key = (stream, allocated)
        requests = self._requests.get(key)
        if requests is None:
            requests = self._requests.keep(key, prepared.pack(self._values, stream, allocated))
        if prepared.needs_keeping_for_graphs and stream and driver.is_capturing(stream):
            prepared.keep_for_graph(stream, (arrays, given, self._arguments))
        for request in requests:
            if status := request.function(*request.arguments):
                # After a trap, the kernel's own report says more than the driver's error.
                faults.raise_pending()
                raise driver.failure(request.description, status)
        if tensors and tensors.written:
            tensors.bump_versions(tensors.written(given))
        if self._own_stream not in (None, stream):
            self._ran_elsewhere(stream)
        return self._results(arrays) if prepared.results else None

    def _verify_again(self, given: Sequence[Any], tensors: _Tensors) -> None:
        """Check the tensors that have moved. Under forward-mode AD, any may have a tangent, so check all."""
        self.verify(given, self._moved if tensors.forward_mode._current_level < 0 else ())
        self._moved = ()

    def _call_with_mixed_libraries(self, given: Sequence[Any], stream: int) -> Any:
        """Launch in order with the streams of the other libraries whose arrays are arguments."""
        prepared = self._prepared
        producers = [x for x in given if library_of(type(x)) == "dlpack"] if prepared.producers else ()
        with streams.shared(stream, prepared.other_stream(), producers) as stream:
            return GpuCall.__call__(self, given, None, stream)

    def _ran_elsewhere(self, stream: int) -> None:
        """A hook for a launch on a stream other than `_own_stream`, which only a bound call sets."""

    def _results(self, arrays: Sequence[Any]) -> Any:
        prepared = self._prepared
        if prepared.returns_outputs and self._arguments is None:
            return as_returned(arrays[: len(prepared.outputs)])
        bases, first = dict(zip(prepared.outputs, arrays)), None
        if self._arguments is not None:
            values: list[Any] = self._arguments.values
            bases |= {buffer: values[position].value for buffer, position in prepared.inputs.items()}
            first = leader(self._arguments.arrays)
        results: list[Any] = []
        for result in prepared.results:
            if not isinstance(result, BufferView):
                results.append(like(result, first))
            elif result == result.buffer.whole():
                base = bases[result.buffer]
                results.append(base if result.buffer in prepared.inputs else like(base, first))
            else:
                results.append(like(prepared.library.view(bases[result.buffer], *result[1:]), first))
        return as_returned(results)


class _BoundCall(GpuCall):
    """A call bound to its arguments. It keeps them alive until its kernels finish, and ignores new ones."""

    def __init__(self, call: GpuCall, given: Sequence[Any]) -> None:
        super().__init__(call._prepared, call._values, call._tensors, call._arguments)
        self._requests, self._moved, self._given = call._requests, call._moved, given
        places = self._tensors.places if self._tensors else ()
        self._addresses = [(given[place], given[place].data_ptr()) for _, place, _ in places]
        self._ends: dict[int, c_void_p] = {}
        with self._prepared.device.current():
            self._own_stream = self._prepared.stream()

    def __call__(
        self, given: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None, stream: int | None = None
    ) -> Any:
        for tensor, address in self._addresses:
            if tensor.data_ptr() != address:
                raise ArgumentError("a tensor's memory was freed or moved after it was bound; bind it again")
            if tensor.requires_grad and drops_gradient(tensor):
                self.verify(self._given)
        return GpuCall.__call__(self, self._given)

    def _ran_elsewhere(self, stream: int) -> None:
        """Keep the arguments alive until this stream is done, since an allocator tracks only an array's own
        stream.
        """
        if not driver.is_capturing(stream):
            if not self._ends:
                weakref.finalize(self, self._prepared.device.outlast, self._ends, self._given).atexit = False
            if stream not in self._ends:
                self._ends[stream] = streams.new_event()
            driver.call("cuEventRecord", self._ends[stream], c_void_p(stream))
