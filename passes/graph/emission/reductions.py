"""Loops: reductions, products, and folds that must run in order.

Reductions over the same axes share one loop, if none needs another's result. A sum that needs a maximum only
through `exp(s - max)` shares the loop too, and is rescaled as the maximum grows. For `softmax(q k) v` that is

    s = q @ k;  new = max(m, rowmax s);  p = exp(s - new);  alpha = exp(m - new)
    l = l * alpha + rowsum p;  acc = acc * alpha + p @ v
"""

from collections.abc import Callable, Sequence
from math import inf, nan

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Block, SSAValue

from ....dialects import tile
from ....dialects.builder import INDEX, Builder
from ..algebra.build import constant, element_type, neutral, select, unwidened
from ..algebra.integers import at_least_zero
from ..algebra.nodes import TRUE, Axis, Binder, Fold, Node, Reduce, State, Times, in_order, is_call, product
from ..algebra.products import online_weight
from ..algebra.rewrite import find, replace
from ..tiling import Tiling
from .memory import Accesses, Surroundings
from .values import Binding, Bindings, Scope, combine, is_tile

Body = Callable[[Bindings, Scope, Sequence[SSAValue]], Sequence[SSAValue]]


class Reductions(Accesses):
    def __init__(self, host: Surroundings, root: Scope, tiling: Tiling) -> None:
        super().__init__(host, root, tiling.rank)
        self.tiling = tiling
        self._vanishing: set[Node] = set()
        """Weights that are zero in the padding, because their scores are masked."""

    def make(self, node: Node, bindings: Bindings, builder: Builder) -> SSAValue:
        if isinstance(node, Reduce):
            self.prepare([node], bindings)
            return self.done[self.key(node, bindings)]
        if isinstance(node, Fold):
            return self._fold(node, bindings, builder)
        return super().make(node, bindings, builder)

    def binding(self, axis: Axis, origin: SSAValue | None, scope: Scope) -> Binding:
        """With no origin, one tile covers the axis."""
        size = self.tiling.size(axis)
        tiled = axis in self.tiling.sizes
        position = self.tiling.positions.get(axis.name, 1) if tiled else None
        if origin is None or self.tiling.is_whole(axis):
            origin, scope = self.scalar(0), self.root
        return Binding(origin, scope, size, position, axis.extent)

    def nest(
        self, axes: Sequence[Axis], bindings: Bindings, scope: Scope, carried: Sequence[SSAValue], body: Body
    ) -> Sequence[SSAValue]:
        """Run over some axes a tile at a time."""
        if not axes:
            return body(bindings, scope, carried)
        axis, rest = axes[0], axes[1:]
        if self.tiling.is_whole(axis):
            return self.nest(
                rest, {**bindings, axis.name: self.binding(axis, None, scope)}, scope, carried, body
            )
        block = Block(arg_types=[INDEX, *(value.type for value in carried)])
        inner = Scope(scope.builder.at_end(block), scope.depth + 1)
        inside = {**bindings, axis.name: self.binding(axis, block.args[0], inner)}
        inner.builder.insert(scf.YieldOp(*self.nest(rest, inside, inner, block.args[1:], body)))
        limits = self.scalar(0), self.scalar(axis.extent), self.scalar(self.tiling.size(axis))
        return scope.builder.insert(scf.ForOp(*limits, carried, block)).results

    def _fold(self, node: Fold, bindings: Bindings, builder: Builder) -> SSAValue:
        shape = self.shape(node.axes, bindings)

        def step(bindings: Bindings, scope: Scope, states: Sequence[SSAValue]) -> list[SSAValue]:
            bindings = {**bindings, **{name: Binding(x, scope) for name, x in zip(node.names, states)}}
            return [self.spread(update, bindings, shape, scope.builder) for update in node.nexts]

        firsts = [self.spread(first, bindings, shape, builder) for first in node.firsts]
        return self.nest(node.bound, bindings, self.home(node, bindings), firsts, step)[node.detail[0]]

    def _available(self, roots: Sequence[Node], bindings: Bindings) -> list[Reduce]:
        """The reductions that could be emitted now and have not been, each after those that it needs."""
        found: dict[Reduce, None] = {}
        seen: set[tuple[Node, frozenset[str]]] = set()

        def visit(node: Node, names: frozenset[str]) -> None:
            if "Reduce" not in node.kinds or (node, names) in seen:
                return
            seen.add((node, names))
            ready = all(axis.name in names for axis in node.axes)
            if ready and self.key(node, bindings) in self.done:
                return
            inner = names.difference(axis.name for axis in node.bound) if isinstance(node, Binder) else names
            for operand in node.operands:
                visit(operand, inner)
            if ready and isinstance(node, Reduce):
                found[node] = None

        for root in roots:
            visit(root, frozenset(bindings))
        return list(found)

    def prepare(self, roots: Sequence[Node], bindings: Bindings) -> None:
        """Emit the reductions that some formulas need, in as few loops as can be."""
        pending = self._available(roots, bindings)
        while pending:
            first, *others = pending
            group, home = [first], self.home(first, bindings)
            looped = not all(map(self.tiling.is_whole, first.bound))
            for node in others if looped else ():
                needs = [x for x in find(Reduce, [node.body]) if x in pending]
                online = online_weight(node)
                follows = online is not None and needs == [online[1]] and online[1] in group
                if node.bound == first.bound and self.home(node, bindings) is home and (follows or not needs):
                    group.append(node)
            results = _Loop(self, group, bindings, home).emit()
            self.done.update((self.key(node, bindings), result) for node, result in zip(group, results))
            pending = [node for node in others if node not in group]

    def masked(self, node: Node, over: Sequence[Axis], padding: Node, bindings: Bindings) -> Node:
        """The value with another in the lanes past the ends of some axes."""
        if padding is constant(0, node.format):
            core = node
            while is_call(core, "convert"):
                core = core.operands[0]
            over = (
                []
                if core in self._vanishing
                else [x for x in over if not self.is_zero_past(node, x, bindings)]
            )
        return select(self.inside(over, bindings), node, padding)

    def follow(
        self, top: Reduce, weights: Sequence[Node], bodies: Sequence[Node], bindings: Bindings
    ) -> list[Node]:
        """Rewrite a loop's terms to use a running maximum, with its scores masked once for all of them."""
        score = unwidened(top.body)
        running = State(top.format, running_name(top), *in_order(top.axes), *top.bound)
        new = {
            top: running,
            score: select(self.inside(top.bound, bindings), score, constant(-inf, score.format)),
        }
        self._vanishing.update(replace(weights, new))
        return replace(bodies, new)


def running_name(top: Reduce) -> str:
    return f"max{top.order}"


class _Loop:
    """Reductions over the same axes, emitted together."""

    def __init__(self, emitter: Reductions, group: list[Reduce], bindings: Bindings, home: Scope) -> None:
        self.emitter, self.group, self.outer, self.home = emitter, group, bindings, home
        self.bound = group[0].bound
        self.online = {node: found for node in group if (found := online_weight(node)) and found[1] in group}
        self.tops = [node for node in group if any(node is top for _, top in self.online.values())]
        self.looped = not all(map(emitter.tiling.is_whole, self.bound))
        # Where nothing needs a running total, lanes keep their own and meet once, after the loop.
        self.by_lane = self.looped and not self.online and not emitter.tiling.products

    def _is_product(self, node: Reduce) -> bool:
        return self.emitter.tiling.products and isinstance(node.body, Times)

    def _format(self, node: Reduce) -> Node:
        """The starting value. Products of narrow integers are summed in 32 bits, and wrap afterwards."""
        narrow = self._is_product(node) and node.format.bytes < 4
        return constant(0, tile.format_of(i32)) if narrow else neutral(node.combiner, node.format)

    def emit(self) -> list[SSAValue]:
        emitter, builder = self.emitter, self.home.builder
        lanes = {**self.outer, **{axis.name: emitter.binding(axis, None, self.home) for axis in self.bound}}
        firsts = [
            emitter.spread(
                self._format(node),
                {},
                emitter.shape([*node.axes, *self.bound[: len(self.bound) * self.by_lane]], lanes),
                builder,
            )
            for node in self.group
            if self.looped
        ]
        results = list(emitter.nest(self.bound, self.outer, self.home, firsts, self._step))
        for position, node in enumerate(self.group):
            if self.by_lane:
                results[position] = self._across_lanes(node, results[position], lanes, builder)
            if node in self.online:
                results[position] = self._spoilt(node, results[position], results, builder)
            results[position] = builder.convert(results[position], element_type(node.format))
        return results

    def _spoilt(
        self, node: Reduce, total: SSAValue, results: Sequence[SSAValue], builder: Builder
    ) -> SSAValue:
        """As written, scores that are all -inf make every weight NaN. The loop made them zero."""
        top = results[self.group.index(self.online[node][1])]
        nothing = builder.apply("eq", top, -inf)
        if (some := at_least_zero(product(axis.extent for axis in self.bound) - 1)) is not TRUE:
            nothing = builder.apply("and", nothing, self.emitter.scalar(some))
        return combine(builder, "select", nothing, self.emitter.scalar(constant(nan, node.format)), total)

    def _across_lanes(self, node: Reduce, value: SSAValue, bindings: Bindings, builder: Builder) -> SSAValue:
        for axis in self.bound:
            if (position := bindings[axis.name].position) is not None:
                value = builder.value(tile.ReduceOp(node.combiner, value, position))
        if is_tile(value) and not self.emitter.shape(node.axes, bindings):
            return builder.value(tile.ExtractOp(value, tile.element_of(value.type)))
        return value

    def _step(self, bindings: Bindings, scope: Scope, totals: Sequence[SSAValue]) -> list[SSAValue]:
        emitter, builder = self.emitter, scope.builder
        bodies = [node.body for node in self.group]
        for top in self.tops:
            weights = [weight for weight, own in self.online.values() if own is top]
            bodies = emitter.follow(top, weights, bodies, bindings)
        if not emitter.tiling.products and not self.tops:
            emitter.prepare(bodies, bindings)
        scales: dict[Node, SSAValue] = {}
        results: list[SSAValue] = []
        for position, (node, body) in enumerate(zip(self.group, bodies)):
            total = totals[position] if totals else None
            if total is not None and node in self.online:
                scale = builder.convert(scales[self.online[node][1]], element_type(node.format))
                total = combine(builder, "mul", total, scale)
            if self._is_product(node):
                results.append(self._multiply(node, body, total, bindings, builder))
                continue
            if node not in self.tops:
                body = emitter.masked(body, self.bound, neutral(node.combiner, node.format), bindings)
            term = emitter.spread(body, bindings, emitter.shape([*node.axes, *self.bound], bindings), builder)
            term = term if self.by_lane else self._across_lanes(node, term, bindings, builder)
            results.append(term if total is None else builder.apply(node.combiner, total, term))
            if total is not None and node in self.tops:
                # While every score is -inf any finite shift will do, and -inf itself would give NaN.
                shift = builder.apply("select", builder.apply("eq", results[-1], -inf), 0.0, results[-1])
                scales[node] = builder.apply("exp", builder.sub(total, shift))
                bindings = {**bindings, running_name(node): Binding(shift, scope)}
        return results

    def _multiply(
        self, node: Reduce, body: Node, total: SSAValue | None, bindings: Bindings, builder: Builder
    ) -> SSAValue:
        emitter = self.emitter
        (depth,) = (axis for axis in self.bound if bindings[axis.name].position is not None)
        rows, columns = (next(x for x in node.axes if bindings[x.name].position == side) for side in (0, 1))
        left, right = sorted(body.operands, key=lambda operand: rows not in operand.axes)
        operands: list[SSAValue] = []
        for operand, other, position in ((left, rows, 1), (right, columns, 0)):
            own = {**bindings, depth.name: bindings[depth.name]._replace(position=position)}
            operand = emitter.masked(operand, [depth], constant(0, operand.format), own)
            emitter.prepare([operand], own)
            operands.append(emitter.spread(operand, own, emitter.shape([other, depth], own), builder))
        return builder.value(tile.MatmulOp(*operands, element_type(self._format(node).format), total))
