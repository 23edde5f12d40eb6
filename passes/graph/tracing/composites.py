"""Ops that are more than one loop nest, taken apart the way an exporter would. Fusion joins them again."""

from collections.abc import Callable, Sequence
from math import inf

from xdsl.dialects.builtin import f32
from xdsl.ir import Operation

from ....dialects.upstream import linalg, tm_tensor
from ..algebra.build import apply, constant, convert, neutral, select
from ..algebra.integers import at_least_zero
from ..algebra.nodes import BOOL, F32, ONE, ZERO, Axis, Node, Scan, State, Tensor, axis, known, with_item
from ..algebra.rewrite import reduce
from .bodies import as_combiner, evaluate
from .shaped import contents, deliver
from .tracer import Formula, Tracer


def _widened(tracer: Tracer, op: Operation, source: Tensor) -> Tensor:
    if source.dtype.bytes >= F32.bytes:
        return source
    return tracer.define(op, source.shape, f32, lambda at: convert(tracer.read(source, at), F32))


def _softmax(tracer: Tracer, op: Operation, x: Tensor, along: int) -> tuple[Tensor, Tensor]:
    """The result and the maxima."""

    def folded(combiner: str, source: Tensor) -> Tensor:
        j = axis("j", x.shape[along])
        formula: Formula = lambda at: reduce(combiner, [j], tracer.read(source, with_item(at, along, j)))  # noqa: E731
        return tracer.define(op, with_item(x.shape, along, ONE), x.element, formula)

    def each(function: Callable[[Node, Node], Node], source: Tensor, rows: Tensor) -> Tensor:
        return tracer.define(
            op, x.shape, x.element, lambda at: function(tracer.read(source, at), tracer.read(rows, at))
        )

    top = folded("max", x)
    weights = each(lambda value, top: apply("exp", apply("sub", value, top)), x, top)
    return each(lambda weight, sum: apply("div", weight, sum), weights, folded("add", weights)), top


def _converted(tracer: Tracer, op: Operation, source: Tensor, output: Tensor) -> Tensor:
    tracer.require_equal(op, source.shape, output.shape, "the output must have the result's shape")
    return tracer.define(
        op, source.shape, output.element, lambda at: convert(tracer.read(source, at), output.dtype)
    )


def softmax(tracer: Tracer, op: linalg.SoftmaxOp) -> None:
    result, _ = _softmax(tracer, op, _widened(tracer, op, contents(tracer, op, op.input)), op.dimension)
    deliver(tracer, op, [op.output], [_converted(tracer, op, result, contents(tracer, op, op.output))])


def attention(tracer: Tracer, op: tm_tensor.AttentionOp) -> None:
    q, k, v = (_widened(tracer, op, contents(tracer, op, value)) for value in op.inputs[:3])
    *batch, queries, head_size = q.shape
    keys, width = v.shape[-2:]
    tracer.require_equal(
        op, k.shape, [*batch, keys, head_size], "the keys must fit the queries and the values"
    )
    tracer.require_equal(op, v.shape[:-2], batch, "the values must have the queries' batch")

    def score(at: Sequence[Node]) -> Node:
        *b, i, j = at
        d = axis("d", head_size)
        return reduce("add", [d], apply("mul", tracer.read(q, [*b, i, d]), tracer.read(k, [*b, j, d])))

    scores = tracer.define(op, [*batch, queries, keys], q.element, score)
    size = known(head_size)
    scale = (
        constant(size**-0.5, q.dtype)
        if size
        else apply("rsqrt", convert(apply("max", head_size, ONE), q.dtype))
    )
    masks = [contents(tracer, op, value) for value in op.inputs[3:]]
    for mask in masks:
        full = [ONE if own is ONE else extent for own, extent in zip(mask.shape, scores.shape)]
        tracer.require_equal(op, mask.shape, full, "the mask must fit the scores")

    def masked(at: Sequence[Node]) -> Node:
        value = apply("mul", tracer.read(scores, at), scale)
        for entry in (tracer.read(mask, at) for mask in masks):
            if entry.dtype == BOOL:
                return select(entry, value, constant(-inf, q.dtype))
            value = apply("add", value, convert(entry, q.dtype))
        return value

    weights, top = _softmax(tracer, op, tracer.define(op, scores.shape, q.element, masked), len(batch) + 1)

    def mixed(at: Sequence[Node]) -> Node:
        *b, i, d = at
        j, zero = axis("j", keys), constant(0, q.dtype)
        unreachable = apply("eq", tracer.read(top, [*b, i, ZERO]), constant(-inf, q.dtype))
        weight = select(unreachable, zero, tracer.read(weights, [*b, i, j]))
        return reduce("add", [j], apply("mul", weight, tracer.read(v, [*b, j, d])))

    result = tracer.define(op, [*batch, queries, width], q.element, mixed)
    deliver(tracer, op, op.outputs, [_converted(tracer, op, result, contents(tracer, op, op.outputs[0]))])


def scan(tracer: Tracer, op: tm_tensor.ScanOp) -> None:
    source, output, start = (contents(tracer, op, value) for value in (op.inputs[0], *op.outputs))
    along, extent = op.dimension, source.shape[op.dimension]
    tracer.require_equal(op, output.shape, source.shape, "the output must have the input's shape")
    others = [*source.shape[:along], *source.shape[along + 1 :]]
    tracer.require_equal(op, start.shape, others, "the accumulator must lack only the scanned axis")

    def running(at: Sequence[Node]) -> Node:
        later = at_least_zero(at[along] - 1)
        value = tracer.read(source, at)
        if not op.inclusive:
            earlier = tracer.read(source, with_item(at, along, at[along] - 1), later)
            value = select(later, earlier, tracer.read(start, [*at[:along], *at[along + 1 :]]))
        if not isinstance(at[along], Axis):
            return value
        state = State(value.dtype, "scanned", *at)
        (update,) = evaluate(tracer, op.body.block, [state, value], at)
        if not (found := as_combiner(update, state, [state])) or found[1] is not value:
            return Scan(value.dtype, "", at[along], select(later, update, value))
        if value is neutral(found[0], value.dtype):
            return value
        wide = convert(value, F32) if value.dtype.is_float and value.dtype.bytes < F32.bytes else value
        return convert(Scan(wide.dtype, found[0], at[along], wide), value.dtype)

    result = tracer.define(op, source.shape, source.element, running)

    def last(at: Sequence[Node]) -> Node:
        some = at_least_zero(extent - 1)
        return select(
            some, tracer.read(result, [*at[:along], extent - 1, *at[along:]], some), tracer.read(start, at)
        )

    deliver(tracer, op, op.outputs, [result, tracer.define(op, others, source.element, last)])
