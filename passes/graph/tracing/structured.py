"""Linalg's loop nests as formulas.

An op says where each iteration writes, and a formula must say which iterations write an element. So the
output's map is solved for its loops: in `out[d0 + d1]` the element `o` gets `d1 = o - d0`, for every `d0`
that puts this in range. The loops left over are folded: in any order where the body is a known combiner, and
else one iteration after another.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir.affine import AffineMap

from ....dialects.location import refuse
from ....dialects.upstream import linalg
from ..algebra.build import (
    all_of,
    apply,
    constant,
    convert,
    in_range,
    negation,
    neutral,
    select,
)
from ..algebra.integers import floordiv, linear, mod
from ..algebra.nodes import (
    FALSE,
    TRUE,
    ZERO,
    Axis,
    Node,
    Tensor,
    axes_among,
    axes_of,
    axis,
    in_order,
    is_call,
    known,
    product,
)
from ..algebra.rewrite import guarded, reduce, replace, substitute, walk
from .bodies import as_combiner, combined, evaluate, fold, only_where, states_for, uses
from .scalars import affine
from .shaped import contents, deliver
from .tracer import Tracer


class Solution(NamedTuple):
    """The iterations that write one element."""

    loops: list[Node]
    """Each loop's index, from the element's indices and the free loops."""
    free: tuple[Axis, ...]
    guard: Node


def _solve(loops: Sequence[Node], written: Sequence[Node], element: Sequence[Node]) -> Solution:
    pairs = [pair for pair in zip(written, element) if pair != (ZERO, ZERO)]
    moved: dict[Node, Node] = {x: at for x, at in pairs if isinstance(x, Axis) and x.operands == at.operands}
    if len(moved) == len(pairs):  # Each index is a loop of its own, as in most ops.
        return Solution(
            [moved.get(x, x) for x in loops], axes_among(x for x in loops if x not in moved), TRUE
        )
    free, values, conditions = list(axes_among(loops)), list(loops), []
    for position, at in enumerate(element):
        steps, _ = linear(written[position]) or ({}, ZERO)
        # Solving for the innermost loop keeps the iterations in their order.
        loop = next((loop for loop in reversed(free) if loop in steps), None)
        if loop is None or not (step := known(steps[loop])):
            conditions.append(apply("eq", written[position], at))
            continue
        multiple = (at - written[position] + loop * step) * (1 if step > 0 else -1)
        size = ZERO + abs(step)
        conditions += [apply("eq", mod(multiple, size), ZERO), in_range([multiple], [loop.extent * size])]
        solved = {loop: floordiv(multiple, size)}
        values, written, conditions = (substitute(nodes, solved) for nodes in (values, written, conditions))
        free.remove(loop)
    return Solution(values, tuple(free), all_of(conditions))


def _at_the_best(
    solution: Solution, which: int, states: Sequence[Node], firsts: Sequence[Node], nexts: Sequence[Node]
) -> Node | None:
    """An argmax or argmin as reductions: `state = x > best ? label : state`, where `best` follows `x`.

    Such a loop keeps the first of equal elements. What it does at a NaN depends on how it is spelled.
    """
    update = nexts[which]
    if not (is_call(update, "select") and update.operands[2] is states[which] and len(solution.free) == 1):
        return None
    (j,), (takes, label, _) = solution.free, update.operands
    beats = takes.operands[0] if is_call(takes, "or") else takes
    if not (is_call(beats, "gt", "lt") and beats.operands[1] in states):
        return None
    x, best = beats.operands
    combiner, position = "max" if is_call(beats, "gt") else "min", states.index(best)
    if uses(x, states) or (label is not x and (label.tensors or uses(label, states))):
        return None

    def first_where(condition: Node) -> Node:
        return reduce("min", [j], select(condition, j, j.extent))

    is_nan = apply("ne", x, x) if x.dtype.is_float else FALSE
    spreads_nan = as_combiner(nexts[position], best, states) == (combiner, x)
    if spreads_nan and takes is apply("or", beats, apply("and", is_nan, apply("eq", best, best))):
        counted = TRUE  # NumPy's: the first NaN wins.
    elif spreads_nan and takes is beats:  # PyTorch's exporter's: nothing from the first NaN on counts.
        counted = TRUE if is_nan is FALSE else apply("lt", j, first_where(is_nan))
    elif nexts[position] is select(beats, x, best) and takes is beats:
        counted = negation(is_nan)
    else:
        return None
    candidate = select(counted, x, neutral(combiner, x.dtype))
    top = reduce(combiner, [j], candidate)
    winner = first_where(apply("or", apply("eq", candidate, top), FALSE if takes is beats else is_nan))
    found = top if label is x else substitute([label], {j: winner})[0]
    return select(replace([takes], {x: top, best: firsts[position]})[0], found, firsts[which])


def _first_of_the_best(
    solution: Solution, which: int, states: Sequence[Node], firsts: Sequence[Node], nexts: Sequence[Node]
) -> Node | None:
    """The label of JAX's argmax or argmin, whose body compares labels too so that it can run in any order.

    From the neutral element and the label 0, it gives the first NaN, or else the first of the best.
    """
    if len(states) != 2 or len(solution.free) != 1 or not is_call(nexts[1 - which], "select"):
        return None
    (j,), old, best, (*_, x) = solution.free, states[which], states[1 - which], nexts[1 - which].operands
    label = convert(j, old.dtype)
    for function, combiner in (("gt", "max"), ("lt", "min")):
        keeps = apply("or", apply(function, best, x), apply("ne", best, best) if x.dtype.is_float else FALSE)
        ties = apply("and", apply("eq", best, x), apply("lt", old, label))
        spelled = [select(apply("or", keeps, ties), old, label), select(keeps, best, x)]
        starts = [constant(0, old.dtype), neutral(combiner, x.dtype)]
        if [nexts[which], nexts[1 - which]] == spelled and [firsts[which], firsts[1 - which]] == starts:
            if uses(x, states):
                return None
            is_nan = apply("ne", x, x) if x.dtype.is_float else FALSE
            wins = apply("or", apply("eq", x, reduce(combiner, [j], x)), is_nan)
            return convert(
                apply("min", reduce("min", [j], select(wins, j, j.extent)), apply("max", j.extent - 1, ZERO)),
                old.dtype,
            )
    return None


class _Nest:
    def __init__(self, tracer: Tracer, op: linalg.StructuredOp) -> None:
        self.tracer, self.op, values = tracer, op, tuple(op.operands)
        self.operands = [
            found if isinstance(found := tracer.values[value], Node) else contents(tracer, op, value)
            for value in values
        ]
        self.maps, self.inputs = op.maps(), len(op.inputs)
        shapes = {x: self._shape(found) for x, found in zip(values, self.operands)}
        self.extents = [shapes[value][position] for value, position in op.loop_sources()]
        # A loop that is folded needs its own name. Other loops share names, and so share proofs.
        every = set(range(len(self.extents)))
        solved = all(
            every == {getattr(x, "position", None) for x in map.results} for map in self.maps[self.inputs :]
        )
        self.loops = [
            axis(f"d{number}" if solved else f"f{next(tracer.plan.numbers)}", extent)
            for number, extent in enumerate(self.extents)
        ]

    @staticmethod
    def _shape(operand: Node | Tensor) -> tuple[Node, ...]:
        return operand.shape if isinstance(operand, Tensor) else ()

    def require_shapes(self) -> None:
        empty = apply("eq", product(self.extents), ZERO)
        for number, (operand, map) in enumerate(zip(self.operands, self.maps)):
            for position, (result, extent) in enumerate(zip(map.results, self._shape(operand))):
                if (loop := getattr(result, "position", None)) is not None and extent is self.extents[loop]:
                    continue
                what = f"axis {position} of operand {number} must fit its loops"
                if loop is not None:
                    self.tracer.require_equal(self.op, [extent], [self.extents[loop]], what)
                    continue
                corners = [affine(result, self.loops)]
                if in_range(corners, [extent]) is TRUE or not linear(corners[0]):
                    continue
                for loop in in_order(corners[0].axes):
                    ends = (ZERO, loop.extent - 1)
                    corners = [x for end in ends for x in substitute(corners, {loop: end})]
                fits = in_range(corners, [extent] * len(corners))
                self.tracer.require(
                    self.op, apply("or", empty, fits), f"mismatched shapes in {self.op.name}: {what}"
                )

    def _input(self, operand: Node | Tensor, map: AffineMap, loops: Sequence[Node]) -> Node:
        if isinstance(operand, Node):
            return operand
        indices = [affine(result, loops) for result in map.results]
        if all(linear(affine(result, self.loops)) for result in map.results):
            return self.tracer.read(operand, indices)
        return self.tracer.extract(self.op, operand, indices)

    def result(self, which: int) -> Tensor:
        output = self.operands[self.inputs + which]
        assert isinstance(output, Tensor)
        if ZERO in self.extents:
            return output
        return self.tracer.define(
            self.op, output.shape, output.element, lambda _: self._formula(which, output)
        )

    def _formula(self, which: int, output: Tensor) -> Node:
        tracer, map, at = self.tracer, self.maps[self.inputs + which], axes_of(output.shape)
        solution = _solve(self.loops, [affine(result, self.loops) for result in map.results], at)
        outputs = [x for x in self.operands[self.inputs :] if isinstance(x, Tensor)]
        firsts = [
            tracer.read(x, at, in_range(at, x.shape)) if other == map else constant(0, x.dtype)
            for x, other in zip(outputs, self.maps[self.inputs :])
        ]
        states = states_for(tracer, firsts, [*at, *solution.free])
        inputs = [
            self._input(x, own, solution.loops) for x, own in zip(self.operands[: self.inputs], self.maps)
        ]
        nexts = evaluate(tracer, self.op.body.block, [*inputs, *states], [*solution.loops, *at])
        if not solution.free and solution.guard is TRUE and "State" not in nexts[which].kinds:
            return nexts[which]
        needed = _dependencies(which, states, nexts)
        if any(self.maps[self.inputs + k] != map for k in needed):
            raise refuse(self.op, "an output reads another that has a different map; run graph-unnest first")
        if solution.free:
            if found := as_combiner(nexts[which], states[which], states):
                combiner, value = found
                value = select(solution.guard, guarded(value, solution.guard), neutral(combiner, value.dtype))
                return combined(combiner, firsts[which], solution.free, value)
            for recognise in (_at_the_best, _first_of_the_best) if solution.guard is TRUE else ():
                if found := recognise(solution, which, states, firsts, nexts):
                    return found

        def advance(current: Sequence[Node]) -> list[Node]:
            updates = replace([nexts[k] for k in needed], {states[k]: x for k, x in zip(needed, current)})
            return only_where(solution.guard, updates, current)

        return fold(tracer, solution.free, at, [firsts[k] for k in needed], advance)[0]


def _dependencies(which: int, states: Sequence[Node], nexts: Sequence[Node]) -> list[int]:
    """The states that one needs, itself first."""
    needed = [which]
    for position in needed:
        used = set(walk([nexts[position]], lambda node: "State" in node.kinds))
        needed += [k for k, state in enumerate(states) if state in used and k not in needed]
    return needed


def structured(tracer: Tracer, op: linalg.StructuredOp) -> None:
    nest = _Nest(tracer, op)
    nest.require_shapes()
    deliver(tracer, op, op.outputs, [nest.result(which) for which in range(len(op.outputs))])
