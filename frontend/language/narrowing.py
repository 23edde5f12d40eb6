"""Checks on the 64-bit scalars that promotion narrows, as in `row * n + wl.arange(N)`.

To the kernel's author such a scalar is a Python integer, so it must not silently lose its high bits. Most of
them are coordinates, which always fit. They can be recognised only after the loops and grids are complete.
"""

from functools import cache
from itertools import product

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import Builder, integer_of
from ...hardware.architectures import MAX_EXTENT
from ...passes.analysis.alignment import never_negative
from ...passes.analysis.wide import may_be_wide
from ...passes.rewriting import all_of, erase
from .checks import EARLY
from .tiles import NARROWED, NEGATIVE_POWER

_MAX_DEPTH = 12  # How far definitions are followed, since shared ones make the walk exponential.
_OF_BOTH = ("add", "sub", "neg", "abs", "min", "max", "select", "and", "or", "xor")
_MODULAR = ("add", "sub", "mul", "and", "or", "xor")


def check_narrowed_scalars(function: Operation) -> None:
    """Assert that each narrowed scalar fits, unless it is a coordinate."""

    @cache
    def is_coordinate(value: SSAValue) -> bool:
        """Whether a value is at most a sum of a few extents.

        The compiler assumes that such sums do not wrap.
        """
        if (known := integer_of(value)) is not None:
            return abs(known) <= MAX_EXTENT
        if isinstance(op := value.owner, Block):
            counts = isinstance(op.parent_op(), scf.ForOp) and value is op.args[0]
            return (counts or isinstance(op.parent_op(), tile.GridOp)) and not _counts_far(op.parent_op())
        function = tile.function_of(op)
        if function == "convert":
            return tile.dtype_of(op.operands[0].type).bytes <= 4 or is_coordinate(op.operands[0])
        if function in ("div", "floordiv", "shr"):
            return is_coordinate(op.operands[0])
        if function in ("mod", "rem"):
            return is_coordinate(op.operands[1])
        if function in _OF_BOTH:
            return all(map(is_coordinate, op.operands[-2:]))
        return isinstance(op, tile.DimOp | warp.PlaceOp | host.ProcessorsOp)

    for op in [op for op in function.walk() if op.attributes.pop(NARROWED, None)]:
        if op.results[0].first_use is not None and not is_coordinate(op.operands[0]):
            _check(op)


def _counts_far(loop: Operation | None) -> bool:
    """Whether a loop's or a grid's counters may pass 32 bits."""
    if isinstance(loop, tile.GridOp):  # The number of its work tiles has a limit of its own.
        return any(may_be_wide(x) and integer_of(step) != 1 for x, step in zip(loop.extents, loop.steps))
    return isinstance(loop, scf.ForOp) and (may_be_wide(loop.lb) or may_be_wide(loop.ub))


def drop_needless_exponent_checks(function: Operation) -> None:
    for check in all_of(tile.AssertOp, function):
        test = check.condition.owner
        exponents = test.operands[:1] if isinstance(test, Operation) else ()  # A constant has none.
        if check.message.data == NEGATIVE_POWER and any(map(never_negative, exponents)):
            erase(check)


def _check(conversion: Operation) -> None:
    """Assert that a narrowed value fits. In a loop, test its first and last values before the loop instead.

    An assertion inside the loop would prevent software pipelining.
    """
    place, values = conversion, list(conversion.operands)
    while isinstance(loop := place.parent_op(), scf.ForOp | tile.GridOp):
        if not (isinstance(loop, scf.ForOp) or _counts_far(loop)) or any(
            _degree(x, loop) > 1 for x in values
        ):
            break
        builder = Builder.before(place := loop)
        spans = (
            [(loop.lb, loop.ub)]
            if isinstance(loop, scf.ForOp)
            else [(builder.constant(0), x) for x in loop.extents]
        )
        ends = [(first, builder.apply("max", first, builder.sub(stop, 1))) for first, stop in spans]
        corners = [dict(zip(_counters(loop), corner)) for corner in product(*ends)]
        values = [
            _at(x, loop, at, builder) for x in values for at in corners[: None if _degree(x, loop) else 1]
        ]
    builder, dtype = Builder.before(place), tile.dtype_of(conversion.results[0].type)
    builder.location, bits = conversion.location, 8 * dtype.bytes
    # A negative number may still be added to an unsigned one, since the sum wraps to the right value.
    wraps = all(tile.function_of(use.operation) in _MODULAR for use in conversion.results[0].uses)
    low = -(2 ** (bits - 1)) if wraps or dtype.kind == "signed" else 0
    high = 2 ** (bits - (dtype.kind == "signed"))
    message = (
        f"a run-time integer does not fit the {bits} bits of the other operand; convert that operand to "
        "wl.i64, or convert the integer to the operand's dtype to let it wrap"
    )
    for value in values:
        fits = builder.apply("and", builder.apply("ge", value, low), builder.apply("lt", value, high))
        builder.insert(tile.AssertOp(fits, message)).attributes[EARLY] = UnitAttr()


def _counters(loop: Operation) -> tuple[SSAValue, ...]:
    return loop.regions[0].block.args[: 1 if isinstance(loop, scf.ForOp) else None]


def _degree(value: SSAValue, loop: Operation, depth: int = _MAX_DEPTH) -> int:
    """0 if a scalar is the same in every iteration, 1 if it is affine in the counters, or else more."""
    if value in _counters(loop):
        return 1
    if not loop.is_ancestor(op := value.owner) or isinstance(op, arith.ConstantOp):
        return 0
    if isinstance(op, Block) or not depth or (function := tile.function_of(op)) is None:
        return 2
    degrees = [_degree(operand, loop, depth - 1) for operand in op.operands]
    if function == "mul":
        return sum(degrees)
    return max(degrees) * (1 if function in ("add", "sub", "neg") else 2)


def _at(value: SSAValue, loop: Operation, counters: dict[SSAValue, SSAValue], builder: Builder) -> SSAValue:
    """Recompute a scalar of the loop's body for the iteration with these counters."""
    if value in counters:
        return counters[value]
    if isinstance(op := value.owner, Block) or not loop.is_ancestor(op):
        return value
    return builder.value(op.clone({x: _at(x, loop, counters, builder) for x in op.operands}))
