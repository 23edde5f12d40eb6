"""Reductions and matmuls.

Reductions over the same axes share one loop, if none needs another's result. A sum that needs a maximum only
through `exp(s - max)` shares the loop too, and is rescaled as the maximum grows. For `softmax(q k) v` that is

    s = q @ k;  new = max(m, rowmax s);  p = exp(s - new);  alpha = exp(m - new)
    l = l * alpha + rowsum p;  acc = acc * alpha + p @ v
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, nan

from xdsl.ir import SSAValue

from ....dialects import tile
from ....dialects.builder import Builder
from ....hardware.dtypes import DTYPES, DType
from ..algebra.build import constant, convert, element_type, neutral, select, unwidened
from ..algebra.integers import at_least_zero
from ..algebra.matmuls import LOWEST, online_weight, rounds, unconverted
from ..algebra.nodes import INT, TRUE, Axis, Binder, Node, Reduce, State, Times, in_order, product
from ..algebra.rewrite import find, reduce, replace
from .stacks import Stacks
from .values import Binding, Bindings, Scope, combine, fits_i32, is_tile


class Reductions(Stacks):
    def make(self, node: Node, bindings: Bindings, builder: Builder) -> SSAValue:
        if isinstance(node, Reduce):
            self.prepare([node], bindings)
            return self.done[self.key(node, bindings)]
        return super().make(node, bindings, builder)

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
            for node, result in _Group(self, group, bindings, home).emit().items():
                self.done.setdefault(self.key(node, bindings), result)
            pending = [node for node in others if node not in group]

    def prepare_beside(
        self, nodes: list[Reduce], bindings: Bindings, work: Callable[[Bindings, Scope], None]
    ) -> None:
        """Emit reductions over the same axes in one loop, which also does other work on what they load."""
        for node, result in _Group(self, nodes, bindings, self.root).emit(work).items():
            self.done[self.key(node, bindings)] = result


def _running(top: Reduce) -> State:
    return State(top.dtype, f"max{top.order}", *in_order(top.axes), *top.bound)


class _Group:
    """Reductions over the same axes, emitted together."""

    def __init__(self, emitter: Reductions, nodes: list[Reduce], bindings: Bindings, home: Scope) -> None:
        self.emitter, self.outer, self.home, self.bound = emitter, bindings, home, nodes[0].bound
        self.online = {node: found for node in nodes if (found := online_weight(node)) and found[1] in nodes}
        """The sums that follow a maximum, each with its weight and that maximum."""
        self.totals: dict[Reduce, Reduce] = {}
        """For each such maximum, the sum of the weights alone."""
        for node, (weight, top) in list(self.online.items()):
            total = reduce("add", self.bound, convert(weight, node.dtype))
            assert isinstance(total, Reduce)
            self.online[self.totals.setdefault(top, total)] = weight, top
        plain = [node for node in (*nodes, *self.totals.values()) if not self._is_matmul(node)]
        self.nodes = list(dict.fromkeys([*plain, *nodes]))
        self.looped = not all(map(emitter.tiling.is_whole, self.bound))
        # Where nothing needs a running total, lanes keep their own and meet once, after the loop.
        self.by_lane = self.looped and not self.online and not emitter.tiling.matmuls
        self.vanishing: list[Node] = []
        """Weights that are zero in the padding, because their scores are masked."""

    def _is_matmul(self, node: Reduce) -> bool:
        return self.emitter.tiling.matmuls and isinstance(node.body, Times)

    def _dtype(self, node: Reduce) -> DType:
        """Matmuls of narrow integers accumulate in 32 bits, and wrap afterwards. An argmax needs no more."""
        if node.dtype == INT and node.combiner in ("min", "max") and fits_i32(node.body):
            has_terms = at_least_zero(product(axis.extent for axis in node.bound) - 1) is TRUE
            return DTYPES["i32"] if has_terms else INT
        return DTYPES["i32"] if self._is_matmul(node) and node.dtype.bytes < 4 else node.dtype

    def _first(self, node: Reduce, lanes: Bindings) -> SSAValue:
        """A running maximum starts finite, or scores of -inf would be shifted by -inf and give NaN."""
        start = neutral(node.combiner, self._dtype(node))
        if node in self.totals:
            start = constant(LOWEST[node.dtype.name], node.dtype)
        shape = self.emitter.shape([*node.axes, *(self.bound if self.by_lane else ())], lanes)
        return self.emitter.spread(start, {}, shape, self.home.builder)

    def emit(self, work: Callable[[Bindings, Scope], None] = lambda *_: None) -> dict[Reduce, SSAValue]:
        def step(bindings: Bindings, scope: Scope, carried: Sequence[SSAValue]) -> list[SSAValue]:
            totals = self._step(bindings, scope, carried)
            work(bindings, scope)
            return totals

        emitter, builder = self.emitter, self.home.builder
        lanes = {**self.outer, **{axis.name: emitter.binding(axis, None, self.home) for axis in self.bound}}
        firsts = [self._first(node, lanes) for node in self.nodes] if self.looped else []
        run = emitter.in_one_loop if all(map(self._is_matmul, self.nodes)) else emitter.nest
        results = dict(zip(self.nodes, run(self.bound, self.outer, self.home, firsts, step)))
        if self.by_lane:
            results = {node: self._across_lanes(node, x, lanes, builder) for node, x in results.items()}
        for top in self.totals:
            self._restore_infinity(top, results, builder)
        return {node: builder.convert(x, element_type(node.dtype)) for node, x in results.items()}

    def _restore_infinity(self, top: Reduce, results: dict[Reduce, SSAValue], builder: Builder) -> None:
        """Where no score has weight, all were -inf. As written, that makes a sum NaN unless it is empty."""
        weightless = builder.apply("eq", results[self.totals[top]], 0.0)
        results[top] = builder.apply("select", weightless, -inf, results[top])
        if (some := at_least_zero(product(axis.extent for axis in self.bound) - 1)) is not TRUE:
            weightless = builder.apply("and", weightless, self.emitter.scalar(some))
        for node in (node for node, (_, own) in self.online.items() if own is top):
            spoilt = self.emitter.scalar(constant(nan, node.dtype))
            results[node] = combine(builder, "select", weightless, spoilt, results[node])

    def _across_lanes(self, node: Reduce, value: SSAValue, bindings: Bindings, builder: Builder) -> SSAValue:
        # The last axis goes first: it lies within warps, and leaves little for them to exchange.
        positions = (bindings[axis.name].position for axis in self.bound)
        for position in sorted((x for x in positions if x is not None), reverse=True):
            value = builder.value(tile.ReduceOp(node.combiner, value, position))
        if is_tile(value) and not self.emitter.shape(node.axes, bindings):
            return builder.value(tile.ExtractOp(value, tile.element_of(value.type)))
        return value

    def _masked(self, node: Node, over: Sequence[Axis], padding: Node, bindings: Bindings) -> Node:
        """The value with another in the lanes past the ends of some axes."""
        if padding is constant(0, node.dtype):
            if unconverted(node) in self.vanishing:
                return node
            over = [axis for axis in over if not self.emitter.is_zero_past(node, axis, bindings)]
        return select(self.emitter.inside(over, bindings), node, padding)

    def _terms(self, bindings: Bindings) -> list[Node]:
        """The bodies, using running maxima, with their scores masked once for all of them."""
        new: dict[Node, Node] = {}
        for top in self.totals:
            score = unwidened(top.body)
            new[top] = _running(top)
            new[score] = self._masked(score, self.bound, constant(-inf, score.dtype), bindings)
        self.vanishing = replace([weight for weight, _ in self.online.values()], new)
        bodies = [node.body for node in self.nodes]
        return replace(bodies, new) if new else bodies

    def _step(self, bindings: Bindings, scope: Scope, carried: Sequence[SSAValue]) -> list[SSAValue]:
        emitter, builder, bodies = self.emitter, scope.builder, self._terms(bindings)
        if not emitter.tiling.matmuls and not self.online:
            emitter.prepare(bodies, bindings)
        scales: dict[Node, SSAValue] = {}
        results: list[SSAValue] = []
        for position, (node, body) in enumerate(zip(self.nodes, bodies)):
            total = carried[position] if carried else None
            if total is not None and node in self.online:
                scale = builder.convert(scales[self.online[node][1]], element_type(node.dtype))
                total = combine(builder, "mul", total, scale)
            if self._is_matmul(node):
                results.append(self._multiply(node, body, total, bindings, builder))
                continue
            if node not in self.totals:
                body = convert(body, self._dtype(node))
                body = self._masked(body, self.bound, neutral(node.combiner, body.dtype), bindings)
            term = emitter.spread(body, bindings, emitter.shape([*node.axes, *self.bound], bindings), builder)
            term = term if self.by_lane else self._across_lanes(node, term, bindings, builder)
            results.append(term if total is None else builder.apply(node.combiner, total, term))
            if total is not None and node in self.totals:
                scales[node] = builder.apply("exp", builder.sub(total, results[-1]))
                bindings = {**bindings, _running(node).detail: Binding(results[-1], scope)}
        return results

    def _multiply(
        self, node: Reduce, body: Node, total: SSAValue | None, bindings: Bindings, builder: Builder
    ) -> SSAValue:
        assert isinstance(body, Times)
        emitter = self.emitter
        summed = [axis for axis in self.bound if bindings[axis.name].position is not None]
        rows, columns = (next(x for x in node.axes if bindings[x.name].position == side) for side in (0, 1))
        left, right = sorted(body.sides, key=lambda operand: rows not in operand.axes)
        operands: list[SSAValue] = []
        for operand, other, position in ((left, rows, 1), (right, columns, 0)):
            own = {**bindings, **{k.name: bindings[k.name]._replace(position=position) for k in summed}}
            operand = self._masked(operand, summed, constant(0, operand.dtype), own)
            emitter.prepare([operand], own)
            operands.append(emitter.spread(operand, own, emitter.shape([other, *summed], own), builder))
        dtype, plus, tf32 = element_type(self._dtype(node)), None if body.scale else total, rounds(body)
        result = builder.value(tile.MatmulOp(operands[0], operands[1], dtype, plus, tf32=tf32, rounds=tf32))
        if not body.scale:
            return result
        result = combine(builder, "mul", result, emitter.value(body.scale, bindings))
        return result if total is None else builder.add(total, result)
