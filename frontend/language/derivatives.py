"""Forward-mode differentiation of an elementwise function that is written in the tile language.

It works on the ops that the function has already emitted, so the function may call helpers, branch and loop.
A value's *tangent* is its derivative with respect to the function's argument.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import tile
from ...passes.analysis.flow import definer, terminator, uses_within
from ...passes.rewriting import add_carried_values, body_of, erase
from .dtypes import ValueKind, f32
from .functions import cos, exp, log, rsqrt, sin, trunc, where
from .tiles import Number, Tile, apply, kind_of, stretch
from .trace import UnlocatedError, builder, current

Tangents = dict[SSAValue, Tile]


def _share(wins: Tile, a: Tile, b: Tile) -> Tile:
    """As in PyTorch, the two operands of a minimum or a maximum share the derivative when they are equal."""
    return where(a == b, 0.5, where(wins, 1.0, 0.0))


# For each function, its partial derivative by each operand, given the result `y` and the operands.
_PARTIALS: dict[str, Sequence[Callable[..., Number]]] = {
    "add": (lambda *_: 1, lambda *_: 1),
    "sub": (lambda *_: 1, lambda *_: -1),
    "neg": (lambda *_: -1,),
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "fma": (lambda y, a, b, c: b, lambda y, a, b, c: a, lambda *_: 1),
    "div": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "rem": (lambda *_: 1, lambda y, a, b: -trunc(a / b)),
    "mod": (lambda *_: 1, lambda y, a, b: -(a // b)),
    "pow": (
        lambda y, a, b: where(b == 0, 0, b * apply("pow", a, b - 1)),
        lambda y, a, b: where(a == 0, 0, y * log(a)),
    ),
    "abs": (lambda y, x: where(x == 0, 0.0, where(x > 0, 1.0, -1.0)),),
    **dict.fromkeys(
        ("max", "maxnum", "min", "minnum"),
        (lambda y, a, b: _share(y == a, a, b), lambda y, a, b: _share(y == b, a, b)),
    ),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * math.log(2),),
    "expm1": (lambda y, x: y + 1,),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: math.log2(math.e) / x,),
    "log1p": (lambda y, x: 1 / (1 + x),),
    "sqrt": (lambda y, x: 0.5 * rsqrt(x),),
    "rsqrt": (lambda y, x: -0.5 * y * y * y,),
    "sin": (lambda y, x: cos(x),),
    "cos": (lambda y, x: -sin(x),),
    "tan": (lambda y, x: 1 + y * y,),
    "tanh": (lambda y, x: 1 - y * y,),
    "erf": (lambda y, x: 2 / math.sqrt(math.pi) * exp(-x * x),),
    "erfc": (lambda y, x: -2 / math.sqrt(math.pi) * exp(-x * x),),
    "erfinv": (lambda y, x: math.sqrt(math.pi) / 2 * exp(y * y),),
    "log10": (lambda y, x: math.log10(math.e) / x,),
    "cbrt": (lambda y, x: 1 / (3 * y * y),),
    "asin": (lambda y, x: rsqrt(1 - x * x),),
    "acos": (lambda y, x: -rsqrt(1 - x * x),),
    "atan": (lambda y, x: 1 / (1 + x * x),),
    "atan2": (lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)),
    "hypot": (lambda y, a, b: a / y, lambda y, a, b: b / y),
    "sinh": (lambda y, x: apply("cosh", x),),
    "cosh": (lambda y, x: apply("sinh", x),),
    "asinh": (lambda y, x: rsqrt(x * x + 1),),
    "acosh": (lambda y, x: rsqrt(x * x - 1),),
    "atanh": (lambda y, x: 1 / (1 - x * x),),
    "copysign": (lambda y, a, b: where(a == 0, 0, y / a), lambda *_: 0.0),
}
_STEP_FUNCTIONS = ("floor", "ceil", "trunc", "round", "floordiv")


def _is_float(value: SSAValue) -> bool:
    return tile.dtype_of(value.type).is_float


def _tangent(value: SSAValue, tangents: Tangents) -> SSAValue:
    """A value's tangent, as f32 of the same shape."""
    return stretch(tangents.get(value, 0.0), ValueKind(f32, tile.shape_of(value.type)))


def _product(tangent: Tile, partial: Number) -> Tile:
    """A zero tangent stays zero beside an infinite partial derivative, as in `sqrt(maximum(x, 0))`."""
    if isinstance(partial, int):
        return tangent if partial > 0 else -tangent
    finite = isinstance(partial, Tile) and not partial.shape
    return tangent * partial if finite or not tangent.shape else where(tangent == 0, 0, tangent * partial)


def _elementwise(op: Operation, tangents: Tangents) -> Tile | None:
    function, operands = tile.function_of(op), [Tile(x) for x in op.operands]
    if function == "convert" or isinstance(op, tile.BroadcastOp | tile.SplatOp):
        return tangents[op.operands[0]]
    if function == "select":
        return where(operands[0], *(tangents.get(x, 0.0) for x in op.operands[1:]))
    if function in _STEP_FUNCTIONS:
        return None
    if function not in _PARTIALS:
        raise UnlocatedError(
            f"cannot differentiate `{function or op.name}`; compute each result from its own element, with "
            "arithmetic, wl.where, and functions such as wl.exp and wl.tanh"
        )
    result, *operands = (x.astype(f32) for x in (Tile(op.results[0]), *operands))
    first, *others = (
        _product(tangents[x], partial(result, *operands))
        for x, partial in zip(op.operands, _PARTIALS[function])
        if x in tangents
    )
    return sum(others, first)


def _through_control_flow(op: scf.IfOp | scf.ForOp, tangents: Tangents) -> None:
    """Carry a tangent beside each float that a branch or a loop carries."""
    floats = [x.index for x in op.results if _is_float(x)]
    is_loop = isinstance(op, scf.ForOp)
    sources = op.iter_args if isinstance(op, scf.ForOp) else op.results  # A branch needs only their types.

    def differentiate(block: Block, carried: Sequence[SSAValue]) -> list[SSAValue]:
        end = terminator(block)
        if is_loop:
            tangents.update({block.args[1 + at]: Tile(x) for at, x in zip(floats, carried)})
        with current().inside(block, builder=builder().before(end)):
            _propagate(body_of(block), tangents)
            return [_tangent(end.operands[at], tangents) for at in floats]

    with current().inside(_block_of(op), builder=builder().before(op)):
        starts = [_tangent(sources[at], tangents) for at in floats]
    ends = add_carried_values(op, starts, differentiate)
    for at, end in zip(floats, ends):
        tangents[definer(end).results[at]] = Tile(end)


def _propagate(ops: Sequence[Operation], tangents: Tangents) -> None:
    for op in ops:
        if tangents.keys().isdisjoint(uses_within(op)) or not any(map(_is_float, op.results)):
            continue
        if isinstance(op, scf.IfOp | scf.ForOp):
            _through_control_flow(op, tangents)
            continue
        with current().inside(_block_of(op), builder=builder().after(op)):
            if (tangent := _elementwise(op, tangents)) is not None:
                tangents[op.results[0]] = tangent


def _block_of(op: Operation) -> Block:
    assert op.parent is not None
    return op.parent


def with_derivative(y: Any, x: Tile) -> tuple[Tile, Tile]:
    """Return `y` as an f32 tile of the shape of `x`, and its derivative by `x`, element by element.

    `y` must have been computed from `x` in the block of code that is being translated. It replaces the
    caller's `y`, which is no longer valid if it came from a branch or a loop.
    """
    kind = ValueKind(f32, kind_of(x).shape)
    holder = builder().insert(tile.ReshapeOp(value := stretch(y, kind), value.type))
    ops = list(builder().point.block.ops)
    tangents: Tangents = {x.value: Tile(builder().before(definer(x.value)).constant(1, f32.element))}
    _propagate(ops[ops.index(definer(x.value)) + 1 : -1], tangents)
    result = holder.source
    erase(holder)
    return Tile(result), tangents.get(result, Tile(builder().constant(0, f32.element)))
