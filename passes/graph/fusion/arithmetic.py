"""Rewrites of a kernel's arithmetic. All but the choice of a product's formats are what `exact` forbids."""

from collections.abc import Sequence
from math import inf

from ....dialects.tile.functions import COMPARISONS
from ....hardware.formats import FORMATS, Format
from ....hardware.multiplicands import is_fp8
from ..algebra.build import apply, constant, convert, is_wider, select, unwidened
from ..algebra.integers import at_least_zero
from ..algebra.nodes import F32, Apply, Const, Node, Reduce, Times, is_call, known, product
from ..algebra.products import as_product, deep_factors, maximum_in, online_weight, unconverted
from ..algebra.rewrite import find, has_loop, reduce, transform, walk
from ..plan import Kernel

_MAX_SUNK_DEPTH = 12  # Factors are looked for this far down. Shared ones would make more exponential.
_STEPPED = ("floor", "ceil", "trunc", "round", "rem", "mod", "floordiv", "bitcast")
_EXACT_IN_ANY_FORMAT = ("select", "neg", "abs", "min", "max", "minnum", "maxnum")


def is_half(format: Format) -> bool:
    return format.is_float and format.bytes == 2


def _has_narrow_results(kernel: Kernel) -> bool:
    """Whether everything that it stores is rounded to 16 bits or fewer in the end."""
    return all(value.format.is_float and value.format.bytes <= 2 for value in kernel.values)


def _is_weighted(node: Node) -> bool:
    return any(map(maximum_in, deep_factors(node)))


def _pull(node: Node, over: Reduce, outside: list[tuple[str, Node]], depth: int = _MAX_SUNK_DEPTH) -> Node:
    """What is left of a term without the factors that are the same in every term. Those go to `outside`."""

    def fixed(part: Node) -> bool:
        return part.axes.isdisjoint(over.bound)

    def without(function: str, part: Node, rest: Node) -> Node:
        outside.append((function, part))
        return _pull(rest, over, outside, depth - 1)

    if not depth or fixed(node) or not isinstance(node, Apply):
        return node
    match node.function, node.operands:
        case "mul", (a, b) if fixed(a) or fixed(b):
            return without("mul", a, b) if fixed(a) else without("mul", b, a)
        case "mul", (a, b):
            return apply("mul", _pull(a, over, outside, depth - 1), _pull(b, over, outside, depth - 1))
        case "div", (a, b) if fixed(b):
            return without("div", b, a)
        case "select", (condition, a, b) if fixed(condition) and 0 in (known(a), known(b)):
            return without("unless", condition, b) if known(a) == 0 else without("if", condition, a)
        case "convert", (source,) if source.format.is_float:
            found: list[tuple[str, Node]] = []
            rest = _pull(source, over, found, depth - 1)
            # A factor may be what keeps a value in the narrower format's range.
            if (
                is_wider(node.format, source.format)
                or unwidened(rest).format == node.format
                or maximum_in(rest)
            ):
                outside += found
                return convert(rest, node.format)
    return node


def _as_mask(node: Node) -> Node:
    """`scores + (c ? 0 : -inf)` as `c ? scores : -inf`, from which later passes can skip whole tiles."""
    for scores, term in (node.operands, node.operands[::-1]) if is_call(node, "add") else ():
        mask = unconverted(term)
        if has_loop(scores) and is_call(mask, "select") and set(map(known, mask.operands[1:])) == {0, -inf}:
            choices = [scores if known(x) == 0 else constant(-inf, node.format) for x in mask.operands[1:]]
            return select(mask.operands[0], *choices)
    return node


def _sink(node: Node) -> Node:
    if not isinstance(node, Reduce):
        return node
    if node.combiner == "and" and is_call(node.body, "eq") and known(node.body.operands[1]) == -inf:
        # Every score is -inf just when the greatest is, and that one is usually at hand.
        top = reduce("max", node.bound, unwidened(node.body.operands[0]))
        return apply("eq", top, constant(-inf, top.format))
    if node.combiner != "add" or not node.format.is_float:
        return node
    outside: list[tuple[str, Node]] = []
    body = _pull(node.body, node, outside)
    if not outside or not (as_product(node) or _is_weighted(body)):
        return node
    zero, scale = constant(0, node.format), constant(1, node.format)
    for function, part in outside:
        if function in ("mul", "div"):
            scale = apply(function, scale, convert(part, node.format))
    if not isinstance(scale, Const):  # An empty sum is 0, even if its factor is 1 / 0.
        scale = select(at_least_zero(product(axis.extent for axis in node.bound) - 1), scale, zero)
    result = apply("mul", reduce("add", node.bound, body), scale)
    for function, part in outside:
        if function in ("if", "unless"):
            result = select(part, result, zero) if function == "if" else select(part, zero, result)
    return result


def sink_factors(kernel: Kernel) -> Kernel:
    """Apply a factor once to a sum, not to each of its terms: attention's scale, and softmax's `1 / l`."""
    values = transform(kernel.values, _sink, has_loop)
    if any(map(online_weight, find(Reduce, values))):
        values = transform(values, _as_mask, has_loop)
    return kernel.with_values(values)


def _byte_in(side: Node) -> Node | None:
    """The 8-bit integer that a float is an exact conversion of."""
    if is_call(side := unwidened(side), "convert") and side.format.is_float and side.format.bytes > 1:
        (source,) = side.operands
        return source if not source.format.is_float and source.format.bytes == 1 else None
    return None


def _bytes_as_halves(sides: Sequence[Node]) -> Sequence[Node]:
    """Either 16-bit float holds every 8-bit integer, so such an operand can take its partner's type."""
    format = next((unwidened(side).format for side in sides if not _byte_in(side)), FORMATS["f16"])
    return [convert(x, format) if (x := _byte_in(side)) and is_half(format) else side for side in sides]


def choose_formats(kernel: Kernel, exact: bool) -> Kernel:
    """Give each product the narrowest operands that it can have, looking through exporters' widening."""

    def narrowest(side: Node) -> Node:
        side = unwidened(side)
        return convert(side, FORMATS["f16"]) if side.format.is_float and side.format.bytes == 1 else side

    def rule(node: Node) -> Node:
        if not (found := as_product(node)):
            return node
        sides = _bytes_as_halves(found.sides)
        if all(is_fp8(unwidened(side).format) for side in sides) and node.format == F32:
            return reduce("add", found.node.bound, Times(node.format, "times", *map(unwidened, sides)))
        a, b = sorted(map(narrowest, sides), key=lambda side: side.format.bytes)
        may_round = not exact and is_half(a.format) and b.format == F32
        same = a.format == b.format or (may_round and (_is_weighted(b) or _has_narrow_results(kernel)))
        operands = (convert(side, a.format if same else node.format) for side in sides)
        return reduce("add", found.node.bound, Times(node.format, "times", *operands))

    return kernel.with_values(transform(kernel.values, rule, has_loop))


def _is_sensitive(node: Node) -> bool:
    """Whether the last bit of a float operand can change the result altogether."""
    if not isinstance(node, Apply) or not node.operands[-1].format.is_float:
        return False
    if node.function in COMPARISONS:
        return not any(isinstance(operand, Const) for operand in node.operands)
    return node.function in _STEPPED or (node.function == "convert" and not node.format.is_float)


def _lifted(node: Node) -> Node:
    if not is_half(node.format):
        return node
    return (
        node.operands[0]
        if is_call(node, "convert") and node.operands[0].format == F32
        else convert(node, F32)
    )


def _in_f32(node: Node) -> Node:
    if isinstance(node, Reduce) and is_half(node.format):
        return convert(reduce(node.combiner, node.bound, _lifted(node.body)), node.format)
    if is_call(node, "convert"):
        widens = is_half(node.operands[0].format) and is_wider(node.format, node.operands[0].format)
        return convert(_lifted(node.operands[0]), node.format) if widens else node
    if not isinstance(node, Apply) or not node.format.is_float or node.format.bytes < 2:
        return node
    if node.function in _EXACT_IN_ANY_FORMAT and not any(is_call(x, "convert") for x in node.operands):
        return node
    function, operands = node.function, list(map(_lifted, node.operands))
    if function == "div" and operands[1].axes < operands[0].axes:
        function, operands[1] = "mul", apply("div", constant(1, operands[1].format), operands[1])
    return convert(apply(function, *operands), node.format)


def drop_roundings(kernel: Kernel) -> Kernel:
    """Compute in f32 what is stored in 16 bits, rounding only for memory and for the tensor cores."""
    if not _has_narrow_results(kernel) or any(map(_is_sensitive, walk(kernel.values))):
        return kernel
    return kernel.with_values(transform(kernel.values, _in_f32))
