"""Take the row sum in softmax's gradient from attention's result: `sum(p * (g @ v.T))` is `sum(g * (p @ v))`.

As written, that sum reads every score, and no kernel can compute a long row of them in place for it. Once it
is gone the scores feed only matmuls, and each of those computes them again. Flash attention does the same,
and it also rounds the scores' gradient to bf16 for those matmuls, so that they run on the tensor cores.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ....hardware.dtypes import DType
from ..algebra.build import apply, convert, read
from ..algebra.matmuls import as_matmul, matmuls_in, narrowest, unconverted
from ..algebra.nodes import TRUE, Axis, Node, Read, Reduce, Tensor, Times, is_call, known
from ..algebra.rewrite import can_fail, element, find, has_loop, reduce, replace, substitute
from ..plan import Block, Kernel, Step
from .arithmetic import BF16

_MAX_STEPS = 128  # Of the search for factors, which shared products would make exponential.


class _Product(NamedTuple):
    factors: Counter[tuple[str, Node]]
    """Each is `mul` or `div` by a value, or a mask that keeps the product `if` or `unless` it holds."""
    coarsest: DType
    """The narrowest dtype that a part of it is rounded to."""

    def values(self, function: str) -> list[Node]:
        return [node for kind, node in self.factors if kind == function]


def _formula(node: Node) -> Node | None:
    """The formula of the element that a node reads; None unless it reads a computed tensor unguarded."""
    if isinstance(node, Read) and node.guard is TRUE and node.tensor.body and not can_fail(node.tensor.body):
        return element(node.tensor, node.indices)
    return None


def _product(term: Node) -> _Product:
    """A float's factors, through the elementwise tensors that it reads and their roundings."""
    found, coarsest, waiting = Counter[tuple[str, Node]](), term.dtype, [("mul", term)]
    for _ in range(_MAX_STEPS):
        if not waiting:
            break
        function, node = waiting.pop()
        coarsest, parts = min(coarsest, node.dtype, key=lambda dtype: dtype.bytes), node.operands
        if is_call(node, "mul") or isinstance(node, Times) or unconverted(node) is not node:
            waiting += [(function, part) for part in parts]
        elif is_call(node, "div") and function == "mul":
            waiting += zip(("mul", "div"), parts)
        elif is_call(node, "select") and function == "mul" and 0 in (sides := list(map(known, parts[1:]))):
            condition = parts[0]
            while isinstance(condition, Read) and (earlier := _formula(condition)):
                condition = earlier
            found["if" if sides[1] == 0 else "unless", condition] += 1
            waiting.append((function, parts[1 if sides[1] == 0 else 2]))
        elif isinstance(node, Read) and (formula := _formula(node)) and not has_loop(formula):
            waiting.append((function, formula))
        elif known(node) != 1:
            found[function, node] += 1
    return _Product(found + Counter(waiting), coarsest)


def _sum_in(node: Node | None) -> Reduce | None:
    """The value without its roundings, if that is a sum of floats over one axis."""
    node = node and unconverted(node)
    is_sum = isinstance(node, Reduce) and node.combiner == "add" and node.count == 1 and node.dtype.is_float
    return node if is_sum and isinstance(node, Reduce) and not has_loop(node.body) else None


def _weight(product: _Product) -> Node | None:
    """The factor `exp(scores[...])` of a product, if it has exactly one."""
    weights = [node for node in product.values("mul") if is_call(node, "exp")]
    return weights[0] if len(weights) == 1 and len(find(Read, weights)) == 1 else None


def _aligned(result: Tensor, weight: Node, column: Axis) -> tuple[Node, _Product] | None:
    """Read `result = p @ v` in the row that has `weight`, at `column`. Also give that element's term."""
    if not (matmul := _sum_in(result.body)) or not (own := _weight(_product(matmul.body))):
        return None
    (ours,), (theirs,) = find(Read, [own]), find(Read, [weight])
    values = {axis: at for axis, at in zip(ours.indices, theirs.indices) if isinstance(axis, Axis)}
    others = {axis for axis in result.indices if isinstance(axis, Axis)} - values.keys()
    if [axis.extent for axis in others] != [column.extent] or matmul.bound[0] not in values:
        return None
    *indices, term = substitute([*result.indices, matmul.body], values | dict.fromkeys(others, column))
    return read(result, indices), _product(term)


def _through_results(total: Reduce, results: list[Tensor], written: set[Tensor]) -> Iterator[Node]:
    """Other formulas for a sum, each of which reads one of some `results` in place of the scores."""
    terms, (key,) = _product(total.body), total.bound
    if not (weight := _weight(terms)):
        return
    normalisers = {
        ("div", node)
        for node in terms.values("div")
        if (row := _sum_in(_formula(node)))
        and row.bound == total.bound
        and _product(row.body).factors == {("mul", weight): 1}
    }
    for factor in terms.values("mul"):
        if not (inner := _sum_in(_formula(factor))) or not (matmul := as_matmul(inner)):
            continue
        gradient, values = sorted(matmul.sides, key=lambda side: key in side.axes)
        wanted = terms.factors - Counter([("mul", factor)]) + _product(values).factors
        if key in gradient.axes or any(x.tensors & written for x in (gradient, *(x for _, x in wanted))):
            continue
        for output, theirs in filter(None, (_aligned(result, weight, inner.bound[0]) for result in results)):
            # With weights that add up to 1, neither form overflows unless the other does.
            divisors = wanted - theirs.factors
            is_average = normalisers & theirs.factors.keys() and divisors.keys() <= normalisers
            is_as_fine = min(theirs.coarsest.bytes, output.dtype.bytes) >= terms.coarsest.bytes == 2
            if theirs.factors <= wanted and is_average and is_as_fine and key not in output.axes:
                term = apply("mul", gradient, convert(output, inner.dtype))
                # It is rounded as `g @ v.T` is, so the two still cancel where one key has all the weight.
                new = convert(convert(reduce("add", inner.bound, term), terms.coarsest), total.dtype)
                for _, divisor in divisors.elements():
                    new = apply("div", new, convert(divisor, total.dtype))
                yield new


def _in_16_bits(total: Tensor, later: Iterable[Step]) -> dict[Tensor, Node] | None:
    """New formulas for the matmuls that follow a sum elementwise, if all can have 16-bit operands."""
    following, bodies = {total}, dict[Tensor, Node]()
    for step in later:
        if not isinstance(step, Tensor) or not step.body or following.isdisjoint(step.body.tensors):
            continue
        if not (matmuls := matmuls_in([step.body])):
            following.update([step] * (step.size is total.size or not has_loop(step.body)))
            continue
        ours, theirs = sorted(matmuls[0].sides, key=lambda side: following.isdisjoint(side.tensors))
        if narrowest(ours).bytes > 2:
            if narrowest(theirs) != BF16:  # An f16 would not hold a small gradient.
                return None
            rounded: dict[Node, Node] = {x: convert(convert(x, BF16), x.dtype) for x in find(Read, [ours])}
            (bodies[step],) = replace([step.body], rounded)
    return bodies


def sum_through_results(block: Block) -> None:
    if not any(isinstance(step, Tensor) and step.body and "exp" in step.body.kinds for step in block.steps):
        return
    written = {tensor for step in block.steps if isinstance(step, Kernel) for tensor in step.outputs}
    results: dict[frozenset[Tensor], list[Tensor]] = {}
    """The matmuls so far, by what their weights are the exponentials of."""
    for position, step in enumerate(block.steps):
        if not isinstance(step, Tensor) or not (total := _sum_in(step.body)):
            continue
        if not (weight := _weight(_product(total.body))):
            continue
        earlier = results.setdefault(weight.tensors, [])
        if as_matmul(total):
            earlier.append(step)
        elif earlier and (new := next(_through_results(total, earlier, written), None)):
            bodies = _in_16_bits(step, block.steps[position + 1 :])
            for tensor, body in ({} if bodies is None else bodies | {step: convert(new, step.dtype)}).items():
                tensor.body = body
