"""Rewrites of a kernel's arithmetic. With `exact`, only a matmul's operands are narrowed, and only exactly.

None may make a finite result infinite or NaN, lose accuracy, or skip a rounding that later code can observe.
So each has a proof of range from `algebra.ranges`, or of what becomes of the value.
"""

from collections.abc import Callable, Sequence
from math import frexp, inf

from ....hardware.dtypes import DTYPES, DType
from ....hardware.mma_dtypes import is_fp8
from ..algebra.build import apply, constant, convert, select, unwidened
from ..algebra.integers import at_least_zero
from ..algebra.matmuls import as_matmul, deep_factors, maximum_in, online_weight, rounds, unconverted
from ..algebra.nodes import F32, Apply, Const, Node, Reduce, Times, is_call, known, product
from ..algebra.ranges import Range, is_softmax_sum, normal_range, range_of, sum_range, unrounded_range
from ..algebra.rewrite import find, has_loop, rebuild, reduce, transform, transform_pairs, walk
from ..plan import Kernel

F16, BF16 = DTYPES["f16"], DTYPES["bf16"]
_MAX_SUNK_DEPTH = 12  # Factors are looked for this far down. Shared ones would make more exponential.
_MODEST = 2.0**8  # A constant within this factor of 1 moves the threshold of underflow by no more.
_SCALING = ("mul", "div", "neg", "abs", "select", "convert")
_ACTIVATIONS = ("exp", "exp2", "tanh", "erf")
_SMOOTH = (*_SCALING, *_ACTIVATIONS, "add", "sub", "min", "max", "minnum", "maxnum", "sqrt", "rsqrt")

Factors = list[tuple[str, Node]]
"""What to do to a sum: `mul` or `div` by a value, or keep it `if` or `unless` a condition holds."""


def is_half(dtype: DType) -> bool:
    return dtype.is_float and dtype.bytes == 2


def _is_weighted(node: Node) -> bool:
    return any(map(maximum_in, deep_factors(node)))


def _pull(node: Node, over: Reduce, outside: Factors, every: bool, depth: int = _MAX_SUNK_DEPTH) -> Node:
    """What is left of a term without factors that are the same in every term. Those go to `outside`.

    Unless `every` one is asked for, only those move that need no proof: masks, a softmax's denominator, and
    the significand of a constant, whose power of two stays behind and scales a bf16 exactly.
    """

    def fixed(part: Node) -> bool:
        return part.axes.isdisjoint(over.bound)

    def inner(part: Node) -> Node:
        return _pull(part, over, outside, every, depth - 1)

    def without(function: str, part: Node, rest: Node) -> Node:
        outside.append((function, part))
        return inner(rest)

    if not depth or fixed(node) or not isinstance(node, Apply):
        return node
    match node.function, node.operands:
        case "mul", (a, b):
            a, b = (b, a) if fixed(a) else (a, b)
            if fixed(b) and every:
                return without("mul", b, a)
            is_modest = isinstance(b, Const) and 1 / _MODEST <= abs(b.value) <= _MODEST
            if is_modest and node.dtype == over.dtype == F32 and unwidened(a).dtype == BF16:
                power = min(1, 2.0 ** (frexp(known(b))[1] - 1))
                outside.append(("mul", constant(known(b) / power, F32)))
                return convert(apply("mul", unwidened(a), constant(power, BF16)), F32)
            return apply("mul", *map(inner, node.operands))
        case "div", (a, b) if fixed(b) and (every or (is_softmax_sum(b) and _is_weighted(a))):
            return without("div", b, a)
        case "select", (condition, a, b) if fixed(condition) and 0 in (known(a), known(b)):
            return without("unless", condition, b) if known(a) == 0 else without("if", condition, a)
        case "convert", (source,) if source.dtype.is_float and min(node.dtype.bytes, source.dtype.bytes) > 1:
            # Another value would be rounded, so only a softmax's weights may change here.
            found: Factors = []
            rest = _pull(source, over, found, False, depth - 1)
            fits = all(unrounded_range(rest).fits(x.dtype) for x in (node, source))
            if fits and _is_weighted(rest):
                outside += found
                return convert(rest, node.dtype)
    return node


def _as_mask(node: Node) -> Node:
    """`scores + (c ? 0 : -inf)` as `c ? scores : -inf`, from which later passes can skip whole tiles."""
    for scores, term in (node.operands, node.operands[::-1]) if is_call(node, "add") else ():
        mask = unconverted(term)
        if has_loop(scores) and is_call(mask, "select") and set(map(known, mask.operands[1:])) == {0, -inf}:
            choices = [scores if known(x) == 0 else constant(-inf, node.dtype) for x in mask.operands[1:]]
            return select(mask.operands[0], *choices)
    return node


def _scaled(total: Node, factors: Factors, some: Node) -> Node | None:
    """A sum times its factors, with no overflow or underflow on the way. `some` is whether it has terms."""
    dtype = total.dtype
    scale, stepwise, size, is_normal = constant(1, dtype), total, Range(1, 1), True
    for function, part in factors:
        part = convert(part, dtype)
        scale, stepwise = apply(function, scale, part), apply(function, stepwise, part)
        size = size.times(range_of(part)) if function == "mul" else size.over(range_of(part))
        is_normal &= size.is_normal(dtype) or is_softmax_sum(part)
    zero = constant(0, dtype)  # An empty sum is 0, even if its factor is 1 / 0.
    if is_normal:
        return apply("mul", total, scale if isinstance(scale, Const) else select(some, scale, zero))
    if len(factors) == 2:
        # Their product is out of range only if both pull the same way, and then one at a time is safe.
        large = apply("ge", apply("abs", scale), constant(normal_range(dtype).least, dtype))
        usable = apply("and", large, apply("lt", apply("abs", scale), constant(inf, dtype)))
        stepwise = select(usable, apply("mul", total, scale), stepwise)
    return select(some, stepwise, zero) if len(factors) <= 2 else None


def _sunk(node: Reduce, every: bool) -> Node | None:
    outside: Factors = []
    body = _pull(node.body, node, outside, every)
    if not outside or not (as_matmul(node) or _is_weighted(body)):
        return None
    if every and not sum_range(node, unrounded_range(body)).is_normal(node.dtype):
        return None
    some = at_least_zero(product(x.extent for x in node.bound) - 1)
    result = _scaled(reduce("add", node.bound, body), [x for x in outside if x[0] in ("mul", "div")], some)
    zero = constant(0, node.dtype)
    for function, part in outside:
        if result and function in ("if", "unless"):
            result = select(part, result, zero) if function == "if" else select(part, zero, result)
    return result


def _from_the_maximum(node: Reduce) -> Node | None:
    """A log-sum-exp shifts by 0 where its maximum is infinite. Choosing later lets one loop find both."""
    if not (is_call(node.body, "exp") and is_call(difference := node.body.operands[0], "sub")):
        return None
    score, shift = difference.operands
    if not is_call(shift, "select") or known(shift.operands[1]) != 0:
        return None
    infinite, _, top = shift.operands
    weight = apply("exp", apply("sub", score, top))
    if infinite is not apply("eq", apply("abs", top), constant(inf, top.dtype)) or not maximum_in(weight):
        return None
    return select(infinite, apply("exp", top), reduce("add", node.bound, weight))


def _sink(node: Node) -> Node:
    if not isinstance(node, Reduce):
        return node
    if node.combiner == "and" and is_call(node.body, "eq") and known(node.body.operands[1]) == -inf:
        # Every score is -inf just when the greatest is, and that one is usually at hand.
        top = reduce("max", node.bound, unwidened(node.body.operands[0]))
        return apply("eq", top, constant(-inf, top.dtype))
    if node.combiner != "add" or not node.dtype.is_float:
        return node
    return _from_the_maximum(node) or _sunk(node, every=True) or _sunk(node, every=False) or node


def _by_reciprocal(node: Node) -> Node:
    """A softmax's denominator is at least 1 and no more than its count of terms, so it has a reciprocal."""
    if is_call(node, "div") and node.dtype == F32 and is_softmax_sum(node.operands[1]):
        weight, total = node.operands
        if total.axes < weight.axes:
            return apply("mul", weight, apply("div", constant(1, F32), total))
    return node


def sink_factors(kernel: Kernel) -> Kernel:
    """Apply a factor once to a sum, not to each of its terms: a quantized operand's scale, or softmax's."""
    values = transform(transform(kernel.values, _sink, has_loop), _by_reciprocal, has_loop)
    if any(map(online_weight, find(Reduce, values))):
        values = transform(values, _as_mask, has_loop)
    return kernel.with_values(values)


def _feeding(nodes: Sequence[Node], through: Callable[[Node], object]) -> set[Node]:
    """Some nodes, and whatever reaches them through nodes of some kind."""
    return {*nodes, *(operand for node in walk(nodes, through) for operand in node.operands)}


def _finer_than(dtype: DType, values: Sequence[Node]) -> set[Node]:
    """The values of which more is asked than to be scaled and rounded to a dtype."""

    def scales(node: Node) -> bool:
        return is_call(node, *_SCALING) and node.dtype != dtype

    others = (node for node in walk(values, has_loop) if not is_call(node, *_SCALING))
    return _feeding([*values, *(operand for node in others for operand in node.operands)], scales)


def byte_in(side: Node) -> Node | None:
    """The 8-bit integer that a float is an exact conversion of."""
    if is_call(side := unwidened(side), "convert") and side.dtype.is_float and side.dtype.bytes > 1:
        (source,) = side.operands
        return source if not source.dtype.is_float and source.dtype.bytes == 1 else None
    return None


def _bytes_as_halves(sides: Sequence[Node]) -> Sequence[Node]:
    """Either 16-bit float holds every 8-bit number, so such an operand can take its partner's type."""
    bytes = [byte_in(x) or (unwidened(x) if is_fp8(unwidened(x).dtype) else None) for x in sides]
    dtypes = [unwidened(side).dtype for side, byte in zip(sides, bytes) if not byte]
    dtype = next((x if is_half(x) else BF16 for x in dtypes), F16)
    return [convert(byte, dtype) if byte else unwidened(side) for side, byte in zip(sides, bytes)]


def choose_dtypes(kernel: Kernel, exact: bool) -> Kernel:
    """Give each matmul the narrowest operands that it can have, looking through exporters' widening.

    Beside a 16-bit operand, a softmax's weights are rounded to its dtype if the result will be.
    """

    def rule(old: Node, node: Node) -> Node:
        if not (found := as_matmul(node)):
            return node
        bound, sides = found.node.bound, list(map(unwidened, found.sides))
        if all(is_fp8(side.dtype) for side in sides) and node.dtype == F32:
            return reduce("add", bound, Times(F32, "times", *sides))
        sides = _bytes_as_halves(sides) if node.dtype.is_float else sides
        a, b = sorted(sides, key=lambda side: side.dtype.bytes)
        same = a.dtype == b.dtype
        if not exact and is_half(a.dtype) and b.dtype == F32 and maximum_in(b):
            same = old not in _finer_than(a.dtype, kernel.values)
        operands = [convert(side, a.dtype if same else node.dtype) for side in sides]
        in_tf32 = rounds(found.node.body) and operands[0].dtype == F32 and not exact
        return reduce("add", bound, Times(node.dtype, "tf32" if in_tf32 else "times", *operands))

    return kernel.with_values(transform_pairs(kernel.values, rule, has_loop))


def _unobserved(values: Sequence[Node]) -> set[Node]:
    """The 16-bit values, computed from a reduction, whose rounding nothing that follows can tell.

    A comparison, a step or a conversion to another kind can tell. So can a sum, by cancelling, unless an
    activation's own error lies between. An f16 also overflows and underflows where an f32 does not. The
    scores of a softmax are exempt from the last two: their rounding is only noise in the weights.
    """
    nodes = list(walk(values, has_loop))
    weights = [node.operands[0] for node in nodes if maximum_in(node)]
    scores = set(walk(weights, lambda node: has_loop(node) and not isinstance(node, Times)))

    def is_smooth(node: Node) -> bool:
        if isinstance(node, Reduce | Times):
            return node.dtype.is_float
        return is_call(node, *_SMOOTH) and node.dtype.is_float and node.dtype.bytes > 1

    def cancels(node: Node) -> bool:
        if is_call(node, "add"):
            return not all(range_of(operand).positive for operand in node.operands)
        return is_call(node, "sub") or (isinstance(node, Reduce) and node.combiner == "add")

    def passes(node: Node) -> bool:
        return has_loop(node) and not isinstance(node, Times) and not is_call(node, *_ACTIVATIONS)

    def finds_empty_rows(node: Node) -> bool:
        return is_call(node, "eq") and node.operands[0] in scores and known(node.operands[1]) == -inf

    stepped = [node for node in nodes if not is_smooth(node) and not finds_empty_rows(node)]
    # Other kernels compute scores again with every rounding, and must agree with their stored statistics.
    statistics = [value for value in values if scores and any(value.axes < x.axes for x in values)]
    finer = [value for value in values if not is_half(value.dtype) or value in statistics]
    observed = _feeding([*stepped, *finer], lambda node: has_loop(node) and not isinstance(node, Times))
    observed |= _feeding([node for node in nodes if cancels(node) and node not in scores], passes)
    coarse = all(value.dtype == BF16 for value in values)
    rounded = (node for node in nodes if is_half(node.dtype) and node not in observed)
    return {node for node in rounded if node in scores or (coarse and node.dtype == BF16)}


def _lifted(node: Node, unrounded: bool) -> Node:
    if unrounded and is_call(node, "convert") and node.operands[0].dtype == F32:
        return node.operands[0]
    return convert(node, F32) if is_half(node.dtype) else node


def _in_pairs(values: Sequence[Node]) -> list[Node]:
    """Widening two 16-bit floats, adding or multiplying, and rounding back is one packed instruction.

    The bits are the same, since f32 has over twice the digits. The terms of a sum keep their form, by which
    matmuls and softmaxes are known.
    """
    terms = {unwidened(node.body) for node in find(Reduce, values)}

    def rule(node: Node) -> Node:
        if not (is_call(node, "convert") and is_half(node.dtype)):
            return node
        (wide,) = node.operands
        if wide.dtype != F32 or not is_call(wide, "add", "mul", *([] if has_loop(wide) else ["sub"])):
            return node
        operands = [convert(operand, node.dtype) for operand in wide.operands]
        is_exact = all(convert(narrow, F32) is operand for narrow, operand in zip(operands, wide.operands))
        return apply(wide.detail, *operands) if is_exact else node

    return transform_pairs(values, lambda old, new: new if old in terms else rule(new))


def drop_roundings(kernel: Kernel) -> Kernel:
    """Keep an accumulator's f32 through the 16-bit arithmetic after it, where nothing can observe that."""
    dropped = _unobserved(kernel.values)

    def rule(old: Node, node: Node) -> Node:
        if old not in dropped and dropped.isdisjoint(old.operands):
            return node
        if not isinstance(node, Apply | Reduce) or len(old.operands) != len(node.operands):
            return node
        operands = [_lifted(new, was in dropped) for was, new in zip(old.operands, node.operands)]
        return convert(operands[0] if is_call(node, "convert") else rebuild(node, operands), node.dtype)

    return kernel.with_values(_in_pairs(transform_pairs(kernel.values, rule, has_loop)))
