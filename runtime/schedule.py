"""Evaluates a host plan for given shapes and strides, to find its buffers and its kernel launches.

A plan that has no `read` step sees no element of an array, and only the alignment of an address. Its schedule
therefore refers to memory by buffer and offset, and serves every later call with the same geometry. Scalars
that only reach kernels, directly or through arithmetic, also stay symbolic. A new random seed, for example,
needs no new schedule.
"""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

from ..errors import ArgumentError
from ..hardware.architectures import MAX_BLOCKS, MAX_EXTENT, VECTOR_BYTES
from ..hardware.dtypes import DTYPES
from ..interpreter.views import fits, span, view_flaw
from . import scalars
from .arguments import CheckedArguments, name_of
from .arrays import Array, dense_strides
from .memo import CAPACITY, Recent
from .plan import CompiledPlan, KernelCode, PlanRegion, PlanStep, Variant, steps_in

CACHED_STEPS, LEAST_SCHEDULES = 2**20, 16


@dataclass(eq=False, slots=True)
class DeviceBuffer:
    """The memory of an argument, a constant or an allocation."""

    format: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    argument: int | None = None
    constant: int | None = None
    misalignment: int = 0
    """Its address modulo VECTOR_BYTES."""

    @property
    def itemsize(self) -> int:
        return DTYPES[self.format].bytes

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.itemsize

    def whole(self) -> "BufferView":
        return BufferView(self, 0, self.shape, self.strides)


class BufferView(NamedTuple):
    buffer: DeviceBuffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def byte_offset(self) -> int:
        return self.offset * self.buffer.itemsize

    def fits(self, unit: int | None, align: int) -> bool:
        size = self.buffer.itemsize
        return fits(self.buffer.misalignment + self.byte_offset, self.shape, self.strides, size, unit, align)


class Map(NamedTuple):
    view: BufferView
    box: Sequence[int]
    cut: int | None = None
    tf32: bool = False
    im2col: tuple[int, ...] = ()


class Passed(NamedTuple):
    """A scalar that the schedule does not depend on.

    Positions past the last argument refer to a `Deferred`.
    """

    position: int


class Deferred(NamedTuple):
    """Arithmetic that must be evaluated on each call, since some of its operands are `Passed`."""

    function: Callable[..., scalars.Scalar]
    operands: Sequence[Any]
    positions: Sequence[int]
    """Those of the operands that are `Passed`."""

    def evaluate(self, values: Sequence[Any]) -> scalars.Scalar:
        return self.function(*[values[x.position] if type(x) is Passed else x for x in self.operands])


@dataclass(frozen=True)
class KernelLaunch:
    """One launch of a kernel."""

    name: str
    grid: tuple[int, int, int]
    ptx: str = field(repr=False)


class Run(NamedTuple):
    kernel: KernelCode
    blocks: int
    arguments: Sequence[Any]
    """Each is a `BufferView`, a `Map`, a `Passed` or a scalar."""

    def launch(self) -> KernelLaunch:
        return KernelLaunch(self.kernel.name, (self.blocks, 1, 1), self.kernel.ptx)


class Clear(NamedTuple):
    buffer: DeviceBuffer


class Copy(NamedTuple):
    source: DeviceBuffer
    buffer: DeviceBuffer


Action = Run | Clear | Copy


class LaunchSequence(NamedTuple):
    actions: Sequence[Action]
    results: Sequence[Any]
    """Each is a `BufferView` or a scalar."""
    deferred: Sequence[Deferred]
    reached: Mapping[Variant, bool]
    """The variants that the call reaches, and whether the plan holds each. If not, actions are missing."""
    reads: bool = False
    """Whether the plan reads a flag from the GPU. The actions are then a guess, and `stepwise` runs it."""

    def effective(self) -> list[Action]:
        """The actions, without those on empty buffers."""
        return [action for action in self.actions if isinstance(action, Run) or action.buffer.bytes]


def buffers_of(action: Action) -> Iterator[DeviceBuffer]:
    if not isinstance(action, Run):
        yield from action
        return
    for argument in action.arguments:
        if isinstance(view := argument.view if isinstance(argument, Map) else argument, BufferView):
            yield view.buffer


def capacity_for(plan: CompiledPlan) -> int:
    """How many schedules of a plan to cache. Those of a large model take a megabyte each."""
    return max(LEAST_SCHEDULES, min(CAPACITY, CACHED_STEPS // (1 + sum(1 for _ in steps_in(plan.body)))))


class Scheduler:
    """Computes and caches the schedules of one plan."""

    def __init__(self, plan: CompiledPlan) -> None:
        self.plan = plan
        self.inspected = inspected = _inspected(plan.body, set())
        self._decoder = _Decoder(inspected)
        self.passed = [
            parameter.shape is None and value not in inspected
            for parameter, value in zip(plan.parameters, plan.body.arguments)
        ]
        self.known = Recent[LaunchSequence](capacity_for(plan))

    def geometry(self, arguments: CheckedArguments) -> Hashable:
        """Return a key that holds everything about the arguments that a schedule depends on."""
        marks: list[Hashable] = [arguments.device]
        for value, passed in zip(arguments.values, self.passed):
            if isinstance(value, Array):
                marks += value.shape, value.strides, value.address % VECTOR_BYTES
            elif not passed:
                marks.append(scalars.bits_of(value))
        return tuple(marks)

    def schedule(self, arguments: CheckedArguments, processors: int) -> LaunchSequence:
        key = self.geometry(arguments)
        return self.known.get(key) or self.known.keep(key, self._evaluate(arguments, processors))

    def _evaluate(self, arguments: CheckedArguments, processors: int) -> LaunchSequence:
        inputs = [Passed(n) if self.passed[n] else value for n, value in enumerate(inputs_of(arguments))]
        return Evaluation(self.plan, processors, self._decoder).sequence(inputs)


def inputs_of(arguments: CheckedArguments) -> list[Any]:
    """The arguments as the plan sees them: arrays as views of buffers, and scalars as they are."""
    return [
        DeviceBuffer(x.format, x.shape, x.strides, position, None, x.address % VECTOR_BYTES).whole()
        if isinstance(x, Array)
        else x
        for position, x in enumerate(arguments.values)
    ]


def _inspected(region: PlanRegion, found: set[int]) -> set[int]:
    """Add to `found` the values that the host needs, as opposed to those that it only passes to kernels.

    The steps are visited in reverse, so that uses come before definitions.
    """
    found.update(region.results)
    for step in reversed(region.steps):
        for inner in step.regions:
            _inspected(inner, found)
        if step.op == "launch":
            found.add(step.operands[0])
        elif step.op != "apply" or step.results[0] in found:
            found.update(step.operands)
    return found


class _Decoder(dict[int, list[tuple[PlanStep, Callable[..., Any] | None]]]):
    """Maps a region's `id` to its steps, each with the function of its operands if it is plain arithmetic."""

    def __init__(self, inspected: Container[int] = ()) -> None:
        """No operand of a value that the host inspects is `Passed`."""
        self._inspected = inspected

    def decode(self, region: PlanRegion) -> list[tuple[PlanStep, Callable[..., Any] | None]]:
        return self.setdefault(id(region), [(step, self._function(step)) for step in region.steps])

    def _function(self, step: PlanStep) -> Callable[..., Any] | None:
        details = step.details
        if step.op == "apply" and len(step.operands) == 2 and step.results[0] in self._inspected:
            return scalars.evaluator(details["function"], details["source"], details["format"])
        return None


class Evaluation:
    """Interprets a host plan. The method `do_OP` takes a step and its operands, and returns its results."""

    def __init__(self, plan: CompiledPlan, processors: int, decoder: _Decoder | None = None) -> None:
        self.plan, self.processors, self._decoder = (
            plan,
            processors,
            _Decoder() if decoder is None else decoder,
        )
        self.values: dict[int, Any] = {}
        self.actions: list[Action] = []
        self.deferred: list[Deferred] = []
        self.reached: dict[Variant, bool] = {}
        self.reads, self.ops = False, OPS

    def sequence(self, inputs: Sequence[Any]) -> LaunchSequence:
        results = [self.returned(result) for result in self.region(self.plan.body, inputs)]
        return LaunchSequence(self.actions, results, self.deferred, self.reached, self.reads)

    def region(self, region: PlanRegion, arguments: Sequence[Any] = ()) -> list[Any]:
        values, ops = self.values, self.ops
        values.update(zip(region.arguments, arguments))
        for step, arithmetic in self._decoder.get(id(region)) or self._decoder.decode(region):
            op, results, operands, _, _ = step
            if arithmetic:  # Most steps are of this kind.
                values[results[0]] = arithmetic(values[operands[0]], values[operands[1]])
            elif len(results) == 1:
                (values[results[0]],) = ops[op](self, step, *map(values.__getitem__, operands))
            else:
                values.update(zip(results, ops[op](self, step, *map(values.__getitem__, operands))))
        return [values[result] for result in region.results]

    def returned(self, result: Any) -> Any:
        """Check a result. A constant is returned as a copy, since the caller may write to it."""
        if not isinstance(result, BufferView):
            return result
        self.check_view(result, self.plan.name)
        if (source := result.buffer).constant is None:
            return result
        copy = DeviceBuffer(source.format, source.shape, source.strides)
        self.actions.append(Copy(source, copy))
        return result._replace(buffer=copy)

    def do_number(self, step: PlanStep) -> Sequence[Any]:
        value = step.details["value"]
        return (value if isinstance(value, int) else scalars.scalar(value, DTYPES[step.details["format"]]),)

    def do_apply(self, step: PlanStep, *operands: Any) -> Sequence[Any]:
        details = step.details
        function = scalars.evaluator(details["function"], details["source"], details["format"])
        return (self.defer(function, operands) if Passed in map(type, operands) else function(*operands),)

    def defer(self, function: Callable[..., scalars.Scalar], operands: Sequence[Any]) -> Passed:
        self.deferred.append(
            Deferred(function, operands, [x.position for x in operands if type(x) is Passed])
        )
        return Passed(len(self.plan.parameters) + len(self.deferred) - 1)

    def do_select(self, step: PlanStep, condition: int, chosen: Any, otherwise: Any) -> Sequence[Any]:
        return (chosen if condition else otherwise,)

    def do_if(self, step: PlanStep, condition: int) -> Sequence[Any]:
        if condition:
            return self.region(step.regions[0])
        return self.region(step.regions[1]) if len(step.regions) > 1 else ()

    def do_for(self, step: PlanStep, start: int, stop: int, stride: int, *carried: Any) -> Sequence[Any]:
        if stride <= 0:
            raise ArgumentError(f"{step.details['at']}: the loop's step is {stride}; it must be positive")
        state: Sequence[Any] = carried
        for index in range(start, stop, stride):
            state = self.region(step.regions[0], (index, *state))
        return state

    def do_while(self, step: PlanStep, *carried: Any) -> Sequence[Any]:
        before, after = step.regions
        condition, *forwarded = self.region(before, carried)
        while condition:
            condition, *forwarded = self.region(before, self.region(after, forwarded))
        return forwarded

    def do_read(self, step: PlanStep, flag: BufferView) -> Sequence[Any]:
        self.reads = True
        return (int(self.flag(flag, step.details["assumed"])),)

    def flag(self, view: BufferView, assumed: bool) -> bool:
        return assumed

    def do_processors(self, step: PlanStep) -> Sequence[Any]:
        return (self.processors,)

    def do_assert(self, step: PlanStep, condition: int) -> Sequence[Any]:
        if not condition:
            raise ArgumentError(f"{step.details['at']}: {step.details['message']}")
        return ()

    def do_dim(self, step: PlanStep, view: BufferView) -> Sequence[Any]:
        return (view.shape[step.details["axis"]],)

    def do_stride(self, step: PlanStep, view: BufferView) -> Sequence[Any]:
        return (view.strides[step.details["axis"]],)

    def do_view(self, step: PlanStep, base: BufferView, offset: int, *rest: int) -> Sequence[Any]:
        rank = len(rest) // 2
        return (BufferView(base.buffer, base.offset + offset, rest[:rank], rest[rank:]),)

    def do_reinterpret(self, step: PlanStep, view: BufferView) -> Sequence[Any]:
        old, size = view.buffer, DTYPES[step.details["format"]].bytes
        if (
            old.argument is None
            or view != old.whole()
            or not view.fits(0, old.itemsize)
            or old.misalignment % size
        ):
            raise ArgumentError(
                f"{step.details['at']}: only a whole, dense argument whose address is a multiple of {size} "
                "can be read as another dtype; pass a copy"
            )
        return (
            replace(old, format=step.details["format"], shape=(old.bytes // size,), strides=(1,)).whole(),
        )

    def do_same(self, step: PlanStep, view: BufferView) -> Sequence[Any]:
        return (view,)

    def do_fits(self, step: PlanStep, view: BufferView) -> Sequence[Any]:
        return (int(view.fits(step.details["unit"], step.details["align"])),)

    def do_assume(self, step: PlanStep, view: BufferView) -> Sequence[Any]:
        self.require_fit(view, step.details["unit"], step.details["align"], step.details["at"])
        return (view,)

    def do_tensor_map(self, step: PlanStep, view: BufferView) -> Sequence[Any]:
        return (Map(view, step.details["box"]),)

    def do_cut_map(self, step: PlanStep, view: BufferView) -> Sequence[Any]:
        return (Map(view, step.details["box"], step.details["axis"]),)

    def do_tf32_map(self, step: PlanStep, view: BufferView) -> Sequence[Any]:
        return (Map(view, step.details["box"], step.details["axis"], tf32=True),)

    def do_im2col_map(self, step: PlanStep, view: BufferView) -> Sequence[Any]:
        return (Map(view, step.details["box"], im2col=tuple(step.details["im2col"])),)

    def do_alloc(self, step: PlanStep, *sizes: int) -> Sequence[Any]:
        given = iter(sizes)
        shape = tuple(next(given) if extent is None else extent for extent in step.details["shape"])
        if not all(0 <= extent <= MAX_EXTENT for extent in shape):
            raise ArgumentError(
                f"{step.details['at']}: a new array would have the shape {shape}; "
                f"each extent must be from 0 to {MAX_EXTENT}"
            )
        buffer = DeviceBuffer(step.details["format"], shape, dense_strides(shape))
        if step.details["zeroed"]:
            self.actions.append(Clear(buffer))
        return (buffer.whole(),)

    def do_constant(self, step: PlanStep) -> Sequence[Any]:
        shape, index = tuple(step.details["shape"]), step.details["index"]
        return (DeviceBuffer(step.details["format"], shape, dense_strides(shape), constant=index).whole(),)

    def do_variant(self, step: PlanStep) -> Sequence[Any]:
        self.reached[step.details["variant"]] = step.details["compiled"]
        return ()

    def do_launch(self, step: PlanStep, blocks: int, *arguments: Any) -> Sequence[Any]:
        kernel, at = self.plan.kernels[step.details["kernel"]], step.details["at"]
        if not 0 <= blocks <= MAX_BLOCKS or blocks % kernel.cluster:
            raise ArgumentError(
                f"{at}: {kernel.name} would have {blocks} blocks; a launch has 0 to {MAX_BLOCKS}, "
                f"in whole clusters of {kernel.cluster}"
            )
        if not blocks:
            return ()
        for argument in arguments:
            if isinstance(argument, Map):
                self.check_view(argument.view, at)
                self.require_fit(argument.view, len(argument.box) - 1, VECTOR_BYTES, at)
            elif isinstance(argument, BufferView):
                self.check_view(argument, at)
        self.actions.append(Run(kernel, blocks, arguments))
        return ()

    def require_fit(self, view: BufferView, unit: int | None, align: int, at: str) -> None:
        if view.fits(unit, align):
            return
        position = view.buffer.argument
        whose = "an array" if position is None else name_of(self.plan, position)
        needs = f"stride 1 along axis {unit}"
        if align > view.buffer.itemsize:
            needs += f", and an address, rows and strides in positive multiples of {align} bytes"
        raise ArgumentError(
            f"{at}: {whose} is used with the shape {view.shape} and strides {view.strides}, "
            f"but the program needs {needs}; pass a dense, aligned copy"
        )

    def check_view(self, view: BufferView, at: str) -> None:
        """Check a view where it is used, since the pure op that made it may be hoisted out of its branch."""
        buffer = view.buffer
        if view.shape is buffer.shape and view.strides is buffer.strides and not view.offset:
            return
        if flaw := view_flaw(span(0, buffer.shape, buffer.strides), view.offset, view.shape, view.strides):
            raise ArgumentError(f"{at}: a view {flaw}")


def ops_of(kind: type[Evaluation]) -> dict[str, Callable[..., Sequence[Any]]]:
    return {name.removeprefix("do_"): getattr(kind, name) for name in dir(kind) if name.startswith("do_")}


OPS = ops_of(Evaluation)
