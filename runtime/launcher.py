"""Runs a plan on a GPU.

It uses the caller's current stream, and the allocator of the caller's array library.

Only a call on DLPack arrays waits for the GPU here; `stepwise` runs the plans that must wait. Any other call
can be captured in a CUDA graph, even the first one.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p
from functools import partial
from typing import Any, NamedTuple

from ..errors import ArgumentError
from ..hardware.architectures import architecture
from . import driver, faults, streams, workspace
from .arguments import CheckedArguments, check_tensor, checked_scalar, clashes
from .arrays import Array, library_of
from .device import Device, DeviceConstant, device
from .libraries import CuPy, gpu_library, leader, like
from .memo import Recent, Remembered, picker
from .packing import LoadedKernel, Packer
from .plan import CompiledPlan, KernelCode
from .scalars import word_of
from .schedule import (
    BufferView,
    KernelLaunch,
    LaunchSequence,
    Run,
    Scheduler,
    capacity_for,
)
from .tensors import drops_gradient, forward_mode, holds, version_bumper

MIN_PARALLEL_LOADS = 4


def as_returned(results: Sequence[Any]) -> Any:
    """Return a single result as it is, several results as a tuple, and no results as None."""
    return tuple(results) if len(results) > 1 else next(iter(results), None)


class Launcher:
    """Launches one plan, and caches what its calls share."""

    def __init__(self, plan: CompiledPlan) -> None:
        self.plan = plan
        self._scheduler = Scheduler(plan)
        self._prepared_schedules = Recent[_PreparedSchedule](capacity_for(plan))
        self._constants: dict[tuple[Device, int], DeviceConstant] = {}
        self._loaded: dict[tuple[Device, str], LoadedKernel] = {}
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
        values = [value.address if type(value) is Array else value for value in arguments.values]
        given = [value.value if type(value) is Array else value for value in arguments.values]
        tensors = prepared.tensors(range(len(given)))
        if tensors:
            tensors.verify(given, tensors.places)
        kept = arguments if prepared.returns_argument or prepared.producers else None
        numbers = prepared.numbers(values)
        return _BoundCall(prepared, numbers, numbers.words, tensors, kept, given)

    def constant(self, gpu: Device, index: int) -> DeviceConstant:
        with self._uploading:
            if (gpu, index) not in self._constants:
                self._constants[gpu, index] = DeviceConstant(gpu, self.plan.constants[index])
            return self._constants[gpu, index]

    def load(self, gpu: Device, kernels: Sequence[KernelCode], stream: Callable[[], int]) -> None:
        """Load many new kernels at once. The driver compiles each one's PTX in the thread that loads it."""
        new = {kernel.name: kernel for kernel in kernels if (gpu, kernel.name) not in self._loaded}
        if len(new) >= MIN_PARALLEL_LOADS and not driver.is_capturing(stream()):
            with ThreadPoolExecutor() as threads:
                list(threads.map(gpu.function, new.values()))

    def loaded(self, gpu: Device, kernel: KernelCode) -> LoadedKernel:
        key = gpu, kernel.name
        return self._loaded.get(key) or self._loaded.setdefault(key, LoadedKernel.of(gpu, kernel))


_TensorPlace = tuple[int, int, int]
"""A tensor's position as a program argument, its index among a call's values, and its span in bytes."""


class _Tensors:
    """Locates the torch tensors among the values that are passed to a call."""

    def __init__(self, plan: CompiledPlan, places: Sequence[_TensorPlace]) -> None:
        self.plan, self.places = plan, places
        written = [place for position, place, _ in places if plan.parameters[position].written]
        self.written = picker(written) if written else None
        self.forward_mode, self.bump_versions = forward_mode(), version_bumper()

    def verify(self, given: Sequence[Any], places: Sequence[_TensorPlace]) -> None:
        """Run the checks that a fingerprint does not cover."""
        for position, place, reach in places:
            check_tensor(self.plan, position, given[place], reach)


class _PreparedSchedule:
    """A schedule prepared for one device and set of array libraries, with its kernels loaded."""

    def __init__(self, launcher: Launcher, gpu: Device, first: Array, arguments: CheckedArguments) -> None:
        scheduler, schedule = launcher._scheduled(arguments)
        if schedule.reads:
            raise ArgumentError(f"{launcher.plan.name} waits for the GPU in a loop, so it can only be called")
        self.geometry, self.passed = scheduler.geometry(arguments), scheduler.passed
        self.plan, self.deferred, self.results = launcher.plan, schedule.deferred, schedule.results
        self.clashes, self.reaches = clashes(launcher.plan, arguments.values), arguments.tensors()
        self.device, self.library, self.number = gpu, gpu_library(first), first.device
        libraries = {x.library for x in arguments.arrays}
        self.producers = "dlpack" in libraries
        self.other_stream = CuPy().stream if {"torch", "cupy"} <= libraries else self.library.stream
        self.is_mixed = self.producers or len(libraries) > 1
        self.only_torch = libraries == {"torch"}
        self.is_current, self.stream = gpu.is_current, self.library.stream
        self.scheduler, self.schedule, self.actions = scheduler, schedule, schedule.effective()
        self.formats = {n: x.format for n, x in enumerate(arguments.values) if isinstance(x, Array)}
        launcher.load(gpu, [action.kernel for action in self.actions if type(action) is Run], self.stream)
        self.constants: dict[int, DeviceConstant] = {}
        self.memory = memory = workspace.arrange(
            schedule,
            len(self.passed),
            lambda n: self.constants.setdefault(n, launcher.constant(gpu, n)).address,
        )
        self.packer = Packer(gpu, self.actions, memory.places, partial(launcher.loaded, gpu))
        self.needs_keeping_for_graphs = bool(self.constants) or not self.only_torch
        self.outputs = memory.outputs
        self.allocators = [self.library.allocator(x.shape, x.format) for x in self.outputs]
        if memory.workspace_bytes is not None:
            self.allocators.append(self.library.allocator((memory.workspace_bytes,), "ui8"))
        returned = (result.buffer for result in self.results if type(result) is BufferView)
        self.inputs = {x: x.argument for x in returned if x.argument is not None}
        """The arguments that it returns, or returns views of."""
        self.returns_argument = bool(self.inputs)
        self.returns_outputs = list(self.results) == [buffer.whole() for buffer in self.outputs]

    def tensors(self, places: Sequence[int | None]) -> _Tensors | None:
        """`places` gives the index of each program argument among the call's values, or None."""
        known = [
            (n, place, self.reaches[n])
            for n, place in enumerate(places)
            if place is not None and n in self.reaches
        ]
        return _Tensors(self.plan, known) if known else None

    def numbers(self, values: list[Any]) -> "_Numbers":
        """Append the deferred scalars to `values`, which holds each argument's address or scalar value."""
        for step in self.deferred:
            values.append(step.evaluate(values))
        return _Numbers(values, tuple(map(word_of, values)))

    def keep_if_captured(self, stream: int, memory: object) -> None:
        """Keep memory alive for a CUDA graph, which may outlive the program and the arrays.

        Only torch does this itself, by giving each graph its own memory pool.
        """
        if driver.is_capturing(stream):
            for constant in self.constants.values():
                constant.keep_for_good()
            if not self.only_torch:
                streams.keep_for_graph(stream, memory)

    def results_from(self, arrays: Sequence[Any], arguments: CheckedArguments | None) -> Any:
        """Build what a call returns from its allocations. It may need its arguments for that."""
        if self.returns_outputs and arguments is None:
            return as_returned(arrays[: len(self.outputs)])
        bases, first = dict(zip(self.outputs, arrays)), None
        if arguments is not None:
            values: list[Any] = arguments.values
            bases |= {buffer: values[position].value for buffer, position in self.inputs.items()}
            first = leader(arguments.arrays)
        results: list[Any] = []
        for result in self.results:
            if not isinstance(result, BufferView):
                results.append(like(result, first))
            elif result == result.buffer.whole():
                base = bases[result.buffer]
                results.append(base if result.buffer in self.inputs else like(base, first))
            else:
                results.append(like(self.library.view(bases[result.buffer], *result[1:]), first))
        return as_returned(results)


class _Numbers(NamedTuple):
    """A call's scalars. The items for its arrays are not read."""

    values: Sequence[Any]
    """Those of the arguments, followed by the deferred ones."""
    words: tuple[int, ...]


class _Variations:
    """Makes calls that differ from a first one, which passed every check, in their addresses and scalars."""

    def __init__(
        self,
        prepared: _PreparedSchedule,
        numbers: _Numbers,
        places: Sequence[int | None],
        first: Sequence[Any],
    ) -> None:
        """`first` has the values in the first call's fingerprint, and `places` gives the index there of each
        of the program's arguments.
        """
        self._prepared, self._tensors = prepared, prepared.tensors(places)
        known = [(n, place) for n, place in enumerate(places) if place is not None]
        arrays = {n: place for n, place in known if prepared.plan.parameters[n].shape is not None}
        scalars = {n: place for n, place in known if prepared.passed[n]}
        self.free, self._positions = {*arrays.values(), *scalars.values()}, list(scalars)
        self._addresses_in, self._scalars_in = picker([*arrays.values()]), picker([*scalars.values()])
        self._first_addresses, self._latest = self._addresses_in(first), (self._scalars_in(first), numbers)
        # The addresses in a fingerprint are put before the other words, and then picked in the right order.
        where = {n: index for index, n in enumerate(arrays)}
        order = [where.get(n, len(arrays) + n) for n in range(len(numbers.words))]
        self._in_order = picker(order)
        self._clashes = [(order[output], order[other], span) for output, other, span in prepared.clashes]
        self._checks = [(where[x[0]], x) for x in self._tensors.places] if self._tensors else ()

    def call(self, given: Sequence[Any]) -> "GpuCall | None":
        """Return the call for a fingerprint's values, or None if they need the full checks."""
        addresses, scalars, (latest, numbers) = (
            self._addresses_in(given),
            self._scalars_in(given),
            self._latest,
        )
        if scalars != latest and (numbers := self._updated(numbers, latest, scalars)) is None:
            return None
        words, first, moved = addresses + numbers.words, self._first_addresses, ()
        if addresses != first:
            for output, other, distances in self._clashes:
                if words[output] - words[other] in distances:
                    return None
            # Freeing or shrinking a tensor's storage gives it another address.
            moved = [place for index, place in self._checks if addresses[index] != first[index]]
        return GpuCall(self._prepared, numbers, self._in_order(words), self._tensors, moved)

    def _updated(self, old: _Numbers, before: Sequence[Any], scalars: Sequence[Any]) -> _Numbers | None:
        """Check the scalars that have changed, and redo only the arithmetic that depends on them."""
        prepared, values, words, changed = self._prepared, list(old.values), list(old.words), set[int]()
        for n, value, earlier in zip(self._positions, scalars, before):
            if value != earlier:
                try:
                    values[n] = checked_scalar(prepared.plan.parameters[n], value)
                except ArgumentError:
                    return None
                changed.add(n)
        for n, step in enumerate(prepared.deferred, len(prepared.passed)):
            if not changed.isdisjoint(step.positions):
                values[n] = step.evaluate(values)
                changed.add(n)
        for n in changed:
            words[n] = word_of(values[n])
        self._latest = scalars, (numbers := _Numbers(values, tuple(words)))
        return numbers


class GpuCall:
    """A call with checked arguments. `__call__` is the hot path, where every line adds to the launch time."""

    __slots__ = "_moved", "_tensors", "numbers", "prepared", "words"

    _arguments: CheckedArguments | None = None
    """Only a bound call keeps these, if it returns one of them or borrows them through DLPack."""
    _own_stream: int | None = None

    def __init__(
        self,
        prepared: _PreparedSchedule,
        numbers: _Numbers,
        words: tuple[int, ...],
        tensors: _Tensors | None,
        moved: Sequence[_TensorPlace] = (),
    ) -> None:
        """`words` has this call's addresses too. The storage of the `moved` tensors is still to check."""
        self.prepared, self.numbers, self.words = prepared, numbers, words
        self._tensors, self._moved = tensors, moved

    def bound(self, given: Sequence[Any]) -> "GpuCall":
        if self._tensors:
            self._tensors.verify(given, self._moved)
        return _BoundCall(self.prepared, self.numbers, self.words, self._tensors, self._arguments, given)

    def remembered(self, places: Sequence[int | None], first: Sequence[Any]) -> Remembered | None:
        return None

    def __call__(
        self, given: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None, stream: int | None = None
    ) -> Any:
        prepared, tensors = self.prepared, self._tensors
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
        if tensors:
            if tensors.forward_mode._current_level >= 0:  # Then any tensor may have a tangent.
                tensors.verify(given, tensors.places)
            for position, place, reach in self._moved:
                if not holds(given[place], self.words[position], reach):
                    check_tensor(prepared.plan, position, given[place], reach)
            self._moved = ()
        words, arrays = self.words, ()
        if prepared.allocators:
            arrays = [allocate() for allocate in prepared.allocators]
            words = (*words, *map(prepared.library.address, arrays))
        if prepared.needs_keeping_for_graphs and stream:
            prepared.keep_if_captured(stream, (arrays, given, self._arguments))
        prepared.packer.run(words, stream)
        if tensors and tensors.written:
            tensors.bump_versions(tensors.written(given))
        if self._own_stream is not None and self._own_stream != stream:
            self._ran_elsewhere(stream)
        return prepared.results_from(arrays, self._arguments) if prepared.results else None

    def _call_with_mixed_libraries(self, given: Sequence[Any], stream: int) -> Any:
        """Launch in order with the streams of the other libraries whose arrays are arguments."""
        prepared = self.prepared
        producers = [x for x in given if library_of(type(x)) == "dlpack"] if prepared.producers else ()
        with streams.shared(stream, prepared.other_stream(), producers) as stream:
            return GpuCall.__call__(self, given, None, stream)

    def _ran_elsewhere(self, stream: int) -> None:
        """A hook for a launch on a stream other than `_own_stream`, which only a bound call sets."""


class _BoundCall(GpuCall):
    """A call bound to its arguments. It keeps them alive until its kernels finish, and ignores new ones."""

    def __init__(
        self,
        prepared: _PreparedSchedule,
        numbers: _Numbers,
        words: tuple[int, ...],
        tensors: _Tensors | None,
        arguments: CheckedArguments | None,
        given: Sequence[Any],
    ) -> None:
        super().__init__(prepared, numbers, words, tensors)
        self._arguments, self._given = arguments, given
        places = self._tensors.places if self._tensors else ()
        self._addresses = [(given[place], given[place].data_ptr()) for _, place, _ in places]
        self._ends: dict[int, c_void_p] = {}
        with prepared.device.current():
            self._own_stream = prepared.stream()

    def remembered(self, places: Sequence[int | None], first: Sequence[Any]) -> Remembered | None:
        prepared, known = self.prepared, {n for n, place in enumerate(places) if place is not None}
        writes_unknown = any(prepared.plan.parameters[n].written for n in prepared.reaches.keys() - known)
        if self._arguments is not None or writes_unknown:
            return None
        variations = _Variations(prepared, self.numbers._replace(words=self.words), places, first)
        return Remembered(variations.call, variations.free)

    def __call__(
        self, given: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None, stream: int | None = None
    ) -> Any:
        for tensor, address in self._addresses:
            if tensor.data_ptr() != address:
                raise ArgumentError("a tensor's memory was freed or moved after it was bound; bind it again")
            if tensor.requires_grad and drops_gradient(tensor) and self._tensors:
                self._tensors.verify(self._given, self._tensors.places)
        return GpuCall.__call__(self, self._given)

    def _ran_elsewhere(self, stream: int) -> None:
        """Keep the arguments alive until this stream is done, since an allocator tracks only an array's own
        stream.
        """
        if not driver.is_capturing(stream):
            if not self._ends:
                weakref.finalize(self, self.prepared.device.outlast, self._ends, self._given).atexit = False
            if stream not in self._ends:
                self._ends[stream] = streams.new_event()
            driver.call("cuEventRecord", self._ends[stream], c_void_p(stream))
