"""A kernel's integer tiles and scalars as polynomials, in the algebra that the graph level uses for indices.

The variables are the coordinates within a tile, the number of trips that each loop has made, and the scalars
that are not sums or products themselves. So `pointer`, which starts at `rows * pitch` and grows by 64 on each
trip, is `p0 * pitch + 64 * trips`. The analysis assumes that arithmetic on coordinates does not overflow.
"""

from functools import reduce
from itertools import count
from math import gcd

from xdsl.dialects import scf
from xdsl.dialects.builtin import i64
from xdsl.ir import BlockArgument, Operation, SSAValue

from ...dialects import tile
from ...dialects.builder import INDEX, Builder, constant_of, integer_of
from ..analysis.flow import is_inside, is_tile, terminator
from ..analysis.masks import NEGATIONS, axes_through
from ..graph.algebra.nodes import INT, ONE, ZERO, Node, Symbol, Unknown, index, known, polynomial, product
from ..graph.algebra.rewrite import find

_MAX_TERMS = 32  # Repeated products would otherwise make a polynomial grow exponentially.
_MAX_SHIFT = 31
_FAR = 2**62  # No coordinate comes near this, and adding one to it does not overflow.
_BOUNDED = ("div", "floordiv", "rem", "mod", "min", "max")  # Their results are variables with known ranges.

Coordinates = tuple[Node, ...]
"""The element of a tile that is wanted: one formula for each of its axes."""


def _is_followed(value: SSAValue) -> bool:
    """Narrow and unsigned integers are often meant to wrap."""
    dtype = tile.dtype_of(value.type)
    return dtype.kind == "signed" and dtype.bytes >= 4


def _keeps_value(source: SSAValue, result: SSAValue) -> bool:
    narrows = tile.dtype_of(source.type).bytes > tile.dtype_of(result.type).bytes
    return _is_followed(source) and (not narrows or tile.element_of(source.type) == INDEX)


def _source_coordinates(op: Operation, at: Coordinates) -> Coordinates | None:
    axes = axes_through(op)
    return None if axes is None else tuple(ZERO if axis is None else at[axis] for axis in axes)


class Polynomials:
    """Reads values as polynomials, and writes polynomials of scalars back as ops."""

    def __init__(self, by_value: bool = False) -> None:
        """With `by_value`, scalars that are the same function of equal polynomials share a variable.

        That suits comparing polynomials, but not emitting them anywhere before the first such scalar.
        """
        self._applied: dict[tuple[object, ...], Node] | None = {} if by_value else None
        self.values: dict[Node, SSAValue] = {}
        """The scalar that each variable stands for. For a loop's trips, that is its counter."""
        self.loops: dict[Node, scf.ForOp] = {}
        """The loop whose trips a variable counts."""
        self._symbols: dict[SSAValue, Node] = {}
        self._found: dict[tuple[SSAValue, Coordinates], Node | None] = {}
        self._clamps: dict[tuple[Node, int], Node] = {}
        self._entered: set[SSAValue] = set()
        self._numbers = count()

    def variable(self, scalar: SSAValue) -> Node:
        if scalar not in self._symbols:
            self._symbols[scalar] = symbol = Symbol(INT, Unknown(next(self._numbers)))
            self.values[symbol] = scalar
        return self._symbols[scalar]

    def varies_in(self, node: Node, op: Operation) -> bool:
        return any(x not in self.values or is_inside(self.values[x], op) for x in find(Symbol, [node]))

    def scalar(self, value: SSAValue) -> Node:
        found = self.of(value, ())
        assert found is not None
        return found

    def of(self, value: SSAValue, at: Coordinates) -> Node | None:
        """The element of an integer tile at some coordinates, or None if it is no polynomial."""
        key = value, at if is_tile(value) else ()
        if key not in self._found:
            found = self._expanded(*key) if _is_followed(value) else None
            if found is None or len(found.terms) > _MAX_TERMS:
                found = None if is_tile(value) else self.variable(value)
            self._found[key] = found
        return self._found[key]

    def _expanded(self, value: SSAValue, at: Coordinates) -> Node | None:
        if (constant := integer_of(value)) is not None:
            return index(constant)
        if isinstance(value, BlockArgument):
            loop = value.block.parent_op()
            if not isinstance(loop, scf.ForOp):
                return None
            self.loops[trips := self.variable(loop.body.block.args[0])] = loop
            return self._carried(value, loop, at, trips)
        op = value.owner
        assert isinstance(op, Operation)
        if isinstance(op, scf.ForOp):
            start, stop, step = map(integer_of, (op.lb, op.ub, op.step))
            if start is None or stop is None or not step:
                return None
            carried = op.body.block.args[1 + op.results.index(value)]
            return self._carried(carried, op, at, index(len(range(start, stop, step))))
        if isinstance(op, tile.IotaOp):
            return at[op.axis.data]
        if (source := _source_coordinates(op, at)) is not None:
            return self.of(op.operands[0], source)
        function = tile.function_of(op)
        if function == "convert" and _keeps_value(op.operands[0], value):
            return self.of(op.operands[0], at)
        if function in _BOUNDED and self._applied is not None and not is_tile(value):
            key = function, value.type, *map(self.scalar, op.operands)
            return self._applied.setdefault(key, self.variable(value))
        if function not in ("add", "sub", "neg", "mul", "shl"):
            return None
        match function, [self.of(x, at) for x in op.operands]:
            case "add", [Node() as a, Node() as b]:
                return a + b
            case "sub", [Node() as a, Node() as b]:
                return a - b
            case "mul", [Node() as a, Node() as b]:
                return a * b
            case "neg", [Node() as a]:
                return a * -1
            case "shl", [Node() as a, Node() as b] if known(b) in range(_MAX_SHIFT):
                return a * 2 ** known(b)
        return None

    def _carried(self, value: BlockArgument, loop: scf.ForOp, at: Coordinates, trips: Node) -> Node | None:
        """A loop's counter, or a value to which each trip adds the same amount, after some trips."""
        if value.index == 0:
            return self.scalar(loop.lb) + trips * self.scalar(loop.step)
        if value in self._entered or (first := self.of(loop.iter_args[value.index - 1], at)) is None:
            return None
        before, found = Symbol(INT, Unknown(next(self._numbers))), self._found
        self._found = {(value, at): before}
        self._entered.add(value)
        after = self.of(terminator(loop.body.block).operands[value.index - 1], at)
        self._entered.remove(value)
        self._found = found
        if after is None or self.varies_in(after - before, loop):
            return None
        return first + trips * (after - before)

    def conditions(self, mask: SSAValue, at: Coordinates, holds: bool = True) -> list[Node] | None:
        """Polynomials that are all at least 0 exactly where the mask equals `holds`, if there are such."""
        op = mask.owner
        if constant_of(mask) == holds:
            return []
        if not is_tile(mask):
            return [self.variable(mask) - 1 if holds else self.variable(mask) * -1]
        if not isinstance(op, Operation):
            return None
        if (source := _source_coordinates(op, at)) is not None:
            return self.conditions(op.operands[0], source, holds)
        function = tile.function_of(op)
        if function == "not":
            return self.conditions(op.operands[0], at, not holds)
        if function == ("and" if holds else "or"):
            left, right = (self.conditions(x, at, holds) for x in op.operands)
            return None if left is None or right is None else list(dict.fromkeys(left + right))
        if function not in NEGATIONS or not _is_followed(op.operands[0]):
            return None
        a, b = (self.of(x, at) for x in op.operands)
        if a is None or b is None:
            return None
        function = function if holds else NEGATIONS[function]
        return [(a - b if function in ("gt", "ge") else b - a) - int(function in ("gt", "lt"))]

    def clamped(self, condition: Node, grid: tile.GridOp) -> Node:
        """The same condition, in a form that does not overflow if its bound is huge, as `sys.maxsize` is.

        Several 64-bit bounds are left alone, since their difference may be small.
        """
        wide = [x for x in condition.terms if any(self._may_be_huge(atom, grid) for atom in x)]
        if not wide:
            constant = condition.terms.get((), 0)
            return condition + (max(-_FAR, min(constant, _FAR)) - constant)
        if len(wide) > 1 or len(wide[0]) > 1:
            return condition
        symbol, factor = product(wide[0]), condition.terms[wide[0]]
        if (key := (symbol, limit := _FAR // abs(factor))) not in self._clamps:
            owner = (value := self.values[symbol]).owner
            builder = (
                Builder.after(owner) if isinstance(owner, Operation) else Builder.before(grid).at_start(owner)
            )
            self._clamps[key] = self.variable(
                builder.apply("max", builder.apply("min", value, limit), -limit)
            )
        return condition + (self._clamps[key] - symbol) * factor

    def _may_be_huge(self, symbol: Node, grid: tile.GridOp) -> bool:
        """Whether it is an i64 that the host gives or that the kernel loads."""
        if (value := self.values.get(symbol)) is None or value.type != i64:
            return False
        return not is_inside(value, grid) or isinstance(value.owner, tile.GatherOp | tile.ExtractOp)

    def emit(self, builder: Builder, node: Node) -> SSAValue:
        """A polynomial of scalars as an `index`. Trips come last, so that the rest can leave their loops."""
        total, counts = builder.constant(0), self.loops.__contains__
        for atoms, factor in sorted(node.terms.items(), key=lambda term: any(map(counts, term[0]))):
            factors = (self._emit_variable(builder, x) for x in sorted(atoms, key=counts))
            total = builder.add(total, reduce(builder.mul, factors, builder.constant(factor)))
        return total

    def _emit_variable(self, builder: Builder, symbol: Node) -> SSAValue:
        value = self.values[symbol]
        if loop := self.loops.get(symbol):
            value = builder.apply("div", builder.sub(value, loop.lb), loop.step)
        return builder.convert(value, INDEX)


class Ranges:
    """Computes in the host plan how large a kernel's scalars can get.

    The results hold if the host plan finds that each of `assumed` is at least 0.
    """

    def __init__(self, polynomials: Polynomials, grid: tile.GridOp) -> None:
        self.polynomials, self.grid, self.plan = polynomials, grid, Builder.before(grid)
        self.assumed: list[Node] = []
        self._found: dict[Node, tuple[Node, Node] | None] = {}

    def of(self, node: Node) -> tuple[Node, Node] | None:
        """A lower and an upper bound that are the same for all work tiles, or None if there are none."""
        ends = self._by_terms(node)
        return ends and (self._tightened(node * -1, ends[0] * -1) * -1, self._tightened(node, ends[1]))

    def _by_terms(self, node: Node) -> tuple[Node, Node] | None:
        low = high = ZERO
        for atoms, factor in node.terms.items():
            least = most = ONE
            for atom in atoms:
                if not (ends := self._of_variable(atom)):
                    return None
                if len(atoms) > 1:  # A product grows with each factor only if none is negative.
                    self.assumed.append(ends[0])
                least, most = least * ends[0], most * ends[1]
            least, most = (least, most) if factor > 0 else (most, least)
            low, high = low + least * factor, high + most * factor
        return low, high

    def _tightened(self, node: Node, high: Node) -> Node:
        """Improve an upper bound for the loops that end where another variable says.

        In `range(start, stop)`, the most trips and the latest start do not occur together.
        """
        is_uneven = (self._is_uneven(x) for atoms in node.terms for x in atoms)
        if not any(is_uneven) or not (ends := self._by_terms(self._at_most(node))):
            return high
        varying = {atoms: factor for atoms, factor in node.terms.items() if self._varies(product(atoms))}
        fixed, step = node - polynomial(varying.items()), index(gcd(*varying.values()))
        return self.apply("min", high, fixed + self.apply("floordiv", ends[1] - fixed, step) * step)

    def _varies(self, node: Node) -> bool:
        return self.polynomials.varies_in(node, self.grid)

    def _is_uneven(self, symbol: Node) -> bool:
        loop, read = self.polynomials.loops.get(symbol), self.polynomials.scalar
        return loop is not None and self._varies(read(loop.ub) - read(loop.lb))

    def _at_most(self, node: Node) -> Node:
        """A polynomial that is never smaller, in which a loop's span stands for its trips times its step,
        and a dividend for its quotient times its divisor."""
        read = self.polynomials.scalar
        for (symbol, *others), factor in ((x, factor) for x, factor in node.terms.items() if x):
            if others or factor < 0 or not self._varies(symbol):
                continue
            op = self.polynomials.values[symbol].owner
            if loop := self.polynomials.loops.get(symbol):
                whole, step = read(loop.ub) - read(loop.lb) - 1, integer_of(loop.step)
            elif isinstance(op, Operation) and tile.function_of(op) in ("div", "floordiv"):
                whole, step = read(op.operands[0]), integer_of(op.operands[1])
            else:
                continue
            if step and step > 0 and factor % step == 0:
                return self._at_most(node - symbol * factor + whole * (factor // step))
        return node

    def apply(self, function: str, *operands: Node) -> Node:
        values = (self.polynomials.emit(self.plan, x) for x in operands)
        return self.polynomials.scalar(self.plan.apply(function, *values))

    def _of_variable(self, symbol: Node) -> tuple[Node, Node] | None:
        if symbol not in self._found:
            self._found[symbol] = self._derive(symbol)
        return self._found[symbol]

    def _derive(self, symbol: Node) -> tuple[Node, Node] | None:
        value, read = self.polynomials.values[symbol], self.polynomials.scalar
        if not is_inside(value, self.grid):
            return symbol, symbol
        if loop := self.polynomials.loops.get(symbol):
            span, step = self.of(read(loop.ub) - read(loop.lb)), self.of(read(loop.step))
            if not (span and step):
                return None
            self.assumed.append(step[0] - 1)
            return ZERO, self.apply("div", span[1] - 1, step[0])
        if isinstance(value, BlockArgument):
            if value.block is not self.grid.body.block:
                return None
            extent, step = read(self.grid.extents[value.index]), read(self.grid.steps[value.index])
            return ZERO, self.apply("div", extent - 1, step) * step
        op = value.owner
        assert isinstance(op, Operation)
        function = tile.function_of(op)
        if function not in _BOUNDED or not _is_followed(value):
            return None
        a, b = (self.of(read(x)) for x in op.operands)
        if not (a and b):
            return None
        if function in ("min", "max"):
            return self.apply(function, a[0], b[0]), self.apply(function, a[1], b[1])
        self.assumed += [a[0], b[0] - 1]
        if function in ("rem", "mod"):
            return ZERO, self.apply("min", a[1], b[1] - 1)
        return self.apply("div", a[0], b[1]), self.apply("div", a[1], b[0])
