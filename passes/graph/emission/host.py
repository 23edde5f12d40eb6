"""The host plan: the function's new body, with its scalars, buffers, views, control flow and kernels."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Sequence
from dataclasses import replace

from xdsl.dialects import func
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, TensorType
from xdsl.ir import Attribute, Region, SSAValue
from xdsl.ir import Block as IRBlock
from xdsl.rewriter import InsertPoint

from ....dialects import host, tile
from ....dialects.builder import Builder
from ....hardware.architectures import MAX_EXTENT, Architecture
from ...tile.specialise import fork
from ..algebra.build import all_of, apply, read
from ..algebra.integers import at_least_zero
from ..algebra.nodes import ONE, TRUE, Complaint, Node, Reduce, Symbol, Tensor, dense_strides, known
from ..algebra.rewrite import find
from ..algebra.windows import Window
from ..plan import (
    Allocate,
    Block,
    Branch,
    Fetch,
    Kernel,
    Launch,
    Loop,
    Plan,
    Require,
    Step,
    Variants,
    While,
    launches_in,
)
from ..scheduling.search import plain_launch
from ..scheduling.workload import Sample
from .kernel import grid_of
from .loops import repeat
from .values import Bindings, Scope, Values


class Host(Values):
    """Emits one block of the plan. It sees what the blocks around it have made."""

    def __init__(self, plan: Plan, target: Architecture, builder: Builder, outer: Host | None = None) -> None:
        self.made: ChainMap[Hashable, SSAValue] = outer.made.new_child() if outer else ChainMap()
        super().__init__(Scope(builder), self.made)  # pyright: ignore[reportArgumentType]
        self.plan, self.target, self.builder = plan, target, builder

    def inner(self, builder: Builder) -> Host:
        return Host(self.plan, self.target, builder, self)

    def bind(self, symbols: Sequence[Symbol], values: Sequence[SSAValue]) -> None:
        self.done.update((self.key(symbol, {}), value) for symbol, value in zip(symbols, values))

    def make(self, node: Node, bindings: Bindings, builder: Builder) -> SSAValue:
        if isinstance(node, Symbol):
            argument, axis, is_stride = self.plan.measures[node]
            return (builder.stride if is_stride else builder.dim)(self.made[argument], axis)
        return super().make(node, bindings, builder)

    def _allocated(self, shape: Sequence[Node], element: Attribute, zeroed: bool) -> SSAValue:
        sizes = [self.scalar(extent) for extent in shape if known(extent) is None]
        return self.builder.value(
            host.AllocOp(tile.ViewType(list(map(known, shape)), element), sizes, zeroed)
        )

    def zeros(self, shape: Sequence[Node], element: Attribute) -> SSAValue:
        return self._allocated(shape, element, zeroed=True)

    def buffer(self, tensor: Tensor) -> SSAValue:
        if tensor in self.plan.constants and tensor not in self.made:
            self.made[tensor] = self.builder.value(host.ConstantOp(self.plan.constants[tensor]))
        if tensor not in self.made:
            self.made[tensor] = self._allocated(tensor.shape, tensor.element, zeroed=False)
        return self.made[tensor]

    def view(self, tensor: Tensor, window: Window) -> SSAValue:
        if window.offset is None:
            return self.buffer(tensor)
        sizes, strides = [x.size for x in window.dimensions], [x.stride for x in window.dimensions]
        key = (tensor, window.dense, window.offset, *sizes, *strides)
        if key not in self.made:
            base = self._row_major(tensor) if window.dense else self.buffer(tensor)
            extents, steps = (list(map(self.scalar, nodes)) for nodes in (sizes, strides))
            self.made[key] = self.builder.view(base, self.scalar(window.offset), extents, steps)
        return self.made[key]

    def views(self, tensor: Tensor, windows: Sequence[Window]) -> list[SSAValue]:
        """With one type, in which an extent that differs among them is `?`."""
        if len(views := [self.view(tensor, x) for x in windows]) == 1:
            return views
        extents = zip(*(tile.ViewType.of(x).shape for x in views))
        shape = [x[0] if len(set(x)) == 1 else None for x in extents]
        ops = [x.owner for x in views if isinstance(x.owner, tile.ViewOp)]
        return [self.builder.value(tile.ViewOp(x.base, x.offset, x.sizes, x.strides, shape)) for x in ops]

    def _row_major(self, argument: Tensor) -> SSAValue:
        """The argument, or a copy if the caller's strides are not those that a reshape of it needs."""

        def same(builder: Builder) -> list[SSAValue]:
            inner = self.inner(builder)
            sizes, strides = (
                list(map(inner.scalar, x)) for x in (argument.shape, dense_strides(argument.shape))
            )
            return [builder.view(self.buffer(argument), 0, sizes, strides)]

        def copy(builder: Builder) -> list[SSAValue]:
            inner, duplicate = (
                self.inner(builder),
                replace(argument, strides=None, body=read(argument, argument.indices)),
            )
            inner.launch(plain_launch(Kernel.storing(duplicate), self.target, Sample())[0])
            return [inner.buffer(duplicate)]

        if (argument, "dense") not in self.made:
            pairs = zip(argument.strides or (), dense_strides(argument.shape), argument.shape)
            dense = all_of(apply("eq", given, wanted) for given, wanted, extent in pairs if extent is not ONE)
            (result,) = self.builder.branch(self.scalar(dense), same, copy)
            self.made[argument, "dense"] = result
        return self.made[argument, "dense"]

    def require(self, condition: Node, complaint: Complaint) -> None:
        if condition is not TRUE and (condition, "holds") not in self.made:
            self.made[condition, "holds"] = value = self.scalar(condition)
            op = host.AssertOp(value, complaint.message)
            op.location = complaint.op.location
            self.builder.insert(op)

    def launch(self, launch: Launch) -> None:
        self._prepare([launch])
        self.builder.insert(grid_of(launch, self, self.builder))

    def _prepare(self, steps: Sequence[Launch | Variants]) -> None:
        """Check the extents of a kernel's launches, and allocate what the last of them writes."""
        for kernel, _ in (part for launch in launches_in(steps[-1:]) for part in launch.parts):
            self.builder.location = kernel.op.location
            message = (
                f"axes that {kernel.op.name} treats as one may hold at most {MAX_EXTENT} elements together"
            )
            for axis in (*kernel.axes, *(x for node in find(Reduce, kernel.values) for x in node.bound)):
                self.require(at_least_zero(axis.extent * -1 + MAX_EXTENT), Complaint(message, kernel.op))
            for store in kernel.stores:
                self.buffer(store.place.tensor)

    def _variants(self, step: Variants) -> None:
        (*_, (_, last)), emitter = step.cases, self
        self._prepare(last)
        if len(last) == 1 and isinstance(last[0], Launch) and last[0].parts[0].tiling.matmuls:
            for condition, _ in step.cases[:-1]:
                self.scalar(condition)  # Out here, the layers of a model share these long formulas.
            emitter = self._for_likely_arrays(self.builder.insert(grid_of(last[0], self, self.builder)))
        emitter._cases(step.cases)

    def _for_likely_arrays(self, general: tile.GridOp) -> Host:
        """Leave arrays with odd strides to one kernel, rather than compile each variant twice."""
        builder, assumed = fork(general)
        inner = self.inner(builder)
        inner.made.update((key, assumed[view]) for key, view in self.made.items() if view in assumed)
        return inner

    def _cases(self, cases: Sequence[tuple[Node, Sequence[Step]]]) -> Sequence[SSAValue]:
        (condition, steps), *others = cases
        if condition is TRUE or not others:
            return self.run(Block(list(steps)))
        return self.builder.branch(
            self.scalar(condition),
            lambda builder: self.inner(builder).run(Block(list(steps))),
            lambda builder: self.inner(builder)._cases(others),
        )

    def run(self, block: Block) -> list[SSAValue]:
        for step in block.steps:
            match step:
                case Launch():
                    self.launch(step)
                case Variants():
                    self._variants(step)
                case Require():
                    self.require(*step)
                case Allocate():
                    self.buffer(step.tensor)
                case Fetch(flag, value, assumed):
                    self.bind([value], [self.builder.value(host.ReadOp(self.buffer(flag), assumed))])
                case Loop():
                    self._loop(step)
                case While():
                    self._while(step)
                case Branch():
                    self._branch(step)
        return [self.scalar(node) for node in block.yields]

    def _loop(self, step: Loop) -> None:
        def body(builder: Builder, counter: SSAValue, carried: Sequence[SSAValue]) -> list[SSAValue]:
            inner = self.inner(builder)
            inner.bind([step.counter, *step.carried], [counter, *carried])
            return inner.run(step.body)

        self.builder.location = step.op.location
        start, stop, stride = map(self.scalar, step.limits)
        self.bind(
            step.results, self.builder.loop(start, stop, stride, list(map(self.scalar, step.firsts)), body)
        )

    def _while(self, step: While) -> None:
        def body(builder: Builder, carried: Sequence[SSAValue]) -> list[SSAValue]:
            inner = self.inner(builder)
            inner.bind(step.carried, carried)
            return inner.run(step.body)

        self.builder.location = step.op.location
        self.bind(step.results, repeat(self.builder, list(map(self.scalar, step.firsts)), body))

    def _branch(self, step: Branch) -> None:
        self.builder.location = step.op.location
        then, otherwise = step.sides
        results = self.builder.branch(
            self.scalar(step.condition),
            lambda builder: self.inner(builder).run(then),
            lambda builder: self.inner(builder).run(otherwise),
        )
        self.bind(step.results, results)


def view_type(type: Attribute) -> Attribute:
    if not isinstance(type, TensorType | MemRefType):
        return type
    return tile.ViewType([None if x == DYNAMIC_INDEX else x for x in type.get_shape()], type.element_type)


def emit(plan: Plan, function: func.FuncOp, target: Architecture) -> func.FuncOp:
    """The function at the `tile` level."""
    block = IRBlock(arg_types=map(view_type, function.function_type.inputs))
    builder = Builder(InsertPoint.at_end(block), function.location)
    emitter = Host(plan, target, builder)
    for argument, value, original in zip(plan.arguments, block.args, function.args):
        value.name_hint = original.name_hint
        if isinstance(argument, Tensor):
            emitter.made[argument] = value
        else:
            emitter.bind([argument], [value])
    for constant in plan.constants:
        emitter.buffer(constant)
    emitter.run(plan.block)
    results = [
        emitter.buffer(result) if isinstance(result, Tensor) else emitter.typed(result, {}, type)
        for result, type in zip(plan.results, function.function_type.outputs)
    ]
    builder.insert(func.ReturnOp(*results))
    lowered = func.FuncOp(function.sym_name.data, (block.arg_types, [x.type for x in results]), Region(block))
    lowered.location = function.location
    return lowered
