"""Loops and branches around whole tensors. They stay loops and branches, in the host plan.

Integers that they carry or give are the plan's scalars, unless they depend on a tensor's elements. Everything
else lives in memory that is allocated before the op and written in place at the end of its regions.

The host waits for a kernel only to learn whether a loop goes on. Where elements decide a branch, both sides
run, and a select follows.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import memref, scf
from xdsl.dialects.builtin import MemRefType, TensorType, i1, i64
from xdsl.ir import Block as IRBlock
from xdsl.ir import Operation, SSAValue

from ....dialects.location import refuse
from ..algebra.build import apply, convert, negation, read
from ..algebra.integers import at_least_zero, bounds
from ..algebra.nodes import BOOL, INT, ZERO, Node, Symbol, Tensor, known
from ..algebra.rewrite import find, guarded, needs_kernel
from ..plan import Allocate, Block, Branch, Fetch, Loop, While
from .scalars import dtype_of, to_index
from .shaped import contents, either
from .tracer import Memory, Tracer, Write

Walk = Callable[[Tracer, IRBlock], Sequence[SSAValue]]
"""Traces a block's ops, and gives what its terminator hands on."""


def write_back(tracer: Tracer, op: Operation, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Have the memory of the first of each pair hold the second. All are read before any is written."""
    copies: list[tuple[Tensor, Tensor, Tensor]] = []
    for target, new in pairs:
        tracer.require_equal(op, new.shape, target.shape, "what it hands on must keep its shape")
        if new is not target and ZERO not in (*new.shape, *target.shape):
            copies.append((target, new, tracer.copy(op, new, target.shape)))
    tracer.writes += [Write(tracer.block, *own, copies[-1][-1]) for own in copies]


@contextmanager
def _inside(tracer: Tracer, block: Block) -> Iterator[None]:
    outer, held = tracer.block, dict(tracer.contents)
    tracer.block = block
    yield
    tracer.block, tracer.contents = outer, held


def _written(tracer: Tracer, op: Operation) -> list[SSAValue]:
    """The memrefs from outside an op that something in it may write."""
    roots: dict[SSAValue, None] = {}
    for nested in op.walk():
        targets = [nested.operands[1]] if isinstance(nested, memref.StoreOp | memref.CopyOp) else []
        if nested.dialect_name() in ("bufferization", "linalg", "tm_tensor"):
            targets = [
                x for x in getattr(nested, "outputs", nested.operands[1:]) if isinstance(x.type, MemRefType)
            ]
        for value in targets:
            while value not in tracer.values and isinstance(value.owner, Operation) and value.owner.operands:
                value = value.owner.operands[0]
            if isinstance(found := tracer.values.get(value), Memory):
                roots[found.root] = None
    return list(roots)


def _hands_on_memref(op: Operation) -> Exception:
    return refuse(op, f"{op.name} cannot hand on a memref; allocate it before the op and write to it")


def _is_for_host(tracer: Tracer, op: Operation, value: SSAValue) -> bool:
    """Whether one of an op's results is a scalar of the plan."""
    if isinstance(value.type, MemRefType):
        raise _hands_on_memref(op)
    integer = not isinstance(value.type, TensorType) and not dtype_of(op, value.type).is_float
    return integer and value not in tracer.in_memory


def _scalars(
    tracer: Tracer, op: Operation, values: Sequence[SSAValue], states: dict[int, Tensor]
) -> tuple[Node, ...]:
    """The values that have no state. If the host cannot know one, the next walk gives it a state."""
    found = {op.results[k]: tracer.scalar(value) for k, value in enumerate(values) if k not in states}
    tracer.in_memory.update(result for result, node in found.items() if needs_kernel(node))
    return tuple(found.values())


def _as_tensor(tracer: Tracer, op: Operation, value: SSAValue) -> Tensor:
    if isinstance(found := tracer.values[value], Node):
        return tracer.define(op, (), value.type, lambda _: found)
    return contents(tracer, op, value)


def _bind(tracer: Tracer, value: SSAValue, state: Tensor) -> None:
    tracer.values[value] = state if isinstance(value.type, TensorType) else read(state, ())


def _state(tracer: Tracer, op: Operation, model: Tensor) -> Tensor:
    state = tracer.memory(op, model.shape, model.element)
    tracer.block.steps.append(Allocate(state))
    return state


def _initialised(tracer: Tracer, op: Operation, first: Tensor) -> Tensor:
    state = _state(tracer, op, first)
    write_back(tracer, op, [(state, first)])
    return state


def _memref_states(tracer: Tracer, op: Operation) -> dict[SSAValue, Tensor]:
    states = {root: _initialised(tracer, op, tracer.contents[root]) for root in _written(tracer, op)}
    tracer.contents |= states
    return states


def _finish(
    tracer: Tracer,
    op: Operation,
    yielded: Sequence[SSAValue],
    states: dict[int, Tensor],
    memrefs: dict[SSAValue, Tensor],
) -> None:
    pairs = [(state, _as_tensor(tracer, op, yielded[position])) for position, state in states.items()]
    write_back(tracer, op, [*pairs, *((state, tracer.contents[root]) for root, state in memrefs.items())])
    tracer.block.yields = _scalars(tracer, op, yielded, states)


def _results(
    tracer: Tracer, op: Operation, values: Sequence[SSAValue], states: dict[int, Tensor]
) -> tuple[Symbol, ...]:
    symbols: list[Symbol] = []
    for position, value in enumerate(values):
        if position in states:
            _bind(tracer, value, states[position])
        else:
            symbols.append(tracer.symbol(dtype_of(op, value.type)))
            tracer.values[value] = symbols[-1]
    return tuple(symbols)


def _carried(tracer: Tracer, op: Operation, firsts: Sequence[SSAValue]) -> dict[int, Tensor]:
    """The states of a loop, by position."""
    return {
        position: _initialised(tracer, op, _as_tensor(tracer, op, first))
        for position, first in enumerate(firsts)
        if not _is_for_host(tracer, op, op.results[position])
    }


def _going(tracer: Tracer, op: Operation, condition: Node, is_first: bool) -> Node:
    """A loop's condition, for the host. Where no kernel runs, the loop is assumed to make one trip."""
    if not needs_kernel(condition):
        return condition
    condition = apply("and", tracer.taken, guarded(condition, tracer.taken))
    flag = _initialised(tracer, op, tracer.define(op, (), i1, lambda _: condition))
    tracer.block.steps.append(Fetch(flag, value := tracer.symbol(BOOL), is_first))
    return value


def _counted_in_memory(tracer: Tracer, op: scf.ForOp, walk: Walk) -> None:
    """A loop whose bounds depend on elements. Only kernels see its counter."""
    start, stop, step = (to_index(tracer.scalar(x)) for x in op.operands[:3])
    positive = apply("gt", step, ZERO)
    tracer.require(op, apply("or", negation(tracer.taken), positive), "the step of scf.for must be positive")
    counter = _initialised(tracer, op, tracer.define(op, (), i64, lambda _: start))
    going = apply("and", positive, apply("lt", read(counter, ()), stop))
    states = _carried(tracer, op, op.iter_args)
    firsts = (_going(tracer, op, going, True), *_scalars(tracer, op, op.iter_args, states))
    memrefs, body, (own, *arguments) = _memref_states(tracer, op), Block(), op.body.block.args
    tracer.values[own] = convert(read(counter, ()), dtype_of(op, own.type))
    carried = (tracer.symbol(BOOL), *_results(tracer, op, arguments, states))
    with _inside(tracer, body):
        _finish(tracer, op, walk(tracer, op.body.block), states, memrefs)
        following = tracer.define(op, (), i64, lambda _: apply("add", read(counter, ()), step))
        write_back(tracer, op, [(counter, following)])
        body.yields = (_going(tracer, op, going, False), *body.yields)
    results = (tracer.symbol(BOOL), *_results(tracer, op, op.results, states))
    tracer.block.steps.append(While(op, carried, firsts, body, results))


def loop(tracer: Tracer, op: scf.ForOp, walk: Walk) -> None:
    if any(needs_kernel(tracer.scalar(x)) for x in op.operands[:3]):
        _counted_in_memory(tracer, op, walk)
        return
    start, stop, step = (to_index(tracer.scalar(x)) for x in op.operands[:3])
    tracer.require(op, at_least_zero(step - 1), "the step of scf.for must be positive")
    states = _carried(tracer, op, op.iter_args)
    firsts = _scalars(tracer, op, op.iter_args, states)
    memrefs, body, (own, *arguments) = _memref_states(tracer, op), Block(), op.body.block.args
    counter = tracer.symbol(INT, bounds(start)[0], max(bounds(start)[0], bounds(stop)[1]))
    tracer.values[own] = convert(counter, dtype_of(op, own.type))
    carried = _results(tracer, op, arguments, states)
    with _inside(tracer, body):
        _finish(tracer, op, walk(tracer, op.body.block), states, memrefs)
    results = _results(tracer, op, op.results, states)
    tracer.block.steps.append(Loop(op, counter, (start, stop, step), carried, firsts, body, results))


def while_loop(tracer: Tracer, op: scf.WhileOp, walk: Walk) -> None:
    """The test is traced twice, ahead of the loop and at the end of its body."""

    def test(arguments: Sequence[SSAValue], is_first: bool) -> tuple[Node, Sequence[SSAValue]]:
        tracer.values.update(zip(op.before_region.block.args, [tracer.values[x] for x in arguments]))
        condition, *forwarded = walk(tracer, op.before_region.block)
        return _going(tracer, op, tracer.scalar(condition), is_first), forwarded

    going, forwarded = test(op.operands, True)
    states = _carried(tracer, op, forwarded)
    firsts = (going, *_scalars(tracer, op, forwarded, states))
    memrefs, body = _memref_states(tracer, op), Block()
    carried = (tracer.symbol(BOOL), *_results(tracer, op, op.after_region.block.args, states))
    with _inside(tracer, body):
        going, forwarded = test(walk(tracer, op.after_region.block), False)
        _finish(tracer, op, forwarded, states, memrefs)
        body.yields = (going, *body.yields)
    results = (tracer.symbol(BOOL), *_results(tracer, op, op.results, states))
    tracer.block.steps.append(While(op, carried, firsts, body, results))


def _both_sides(tracer: Tracer, op: scf.IfOp, condition: Node, walk: Walk) -> None:
    outer, held, written = tracer.taken, tracer.contents, _written(tracer, op)
    sides: list[list[Tensor]] = []
    for region, taken in zip(op.regions, (condition, negation(condition))):
        tracer.taken, tracer.contents = apply("and", outer, guarded(taken, outer)), dict(held)
        yielded = walk(tracer, region.block) if region.blocks else ()
        sides.append([*(_as_tensor(tracer, op, x) for x in yielded), *(tracer.contents[x] for x in written)])
    tracer.taken, tracer.contents = outer, held
    chosen = [either(tracer, op, condition, a, b) for a, b in zip(*sides)]
    for result, tensor in zip(op.results, chosen):
        _bind(tracer, result, tensor)
    tracer.contents.update(zip(written, chosen[len(op.results) :]))


def branch(tracer: Tracer, op: scf.IfOp, walk: Walk) -> None:
    condition = tracer.scalar(op.cond)
    if known(condition) is not None:
        for block in op.regions[1 - known(condition)].blocks:
            tracer.values.update(zip(op.results, [tracer.values[value] for value in walk(tracer, block)]))
        return
    if any(isinstance(type, MemRefType) for type in op.result_types):
        raise _hands_on_memref(op)
    if needs_kernel(condition):
        _both_sides(tracer, op, condition, walk)
        return
    memrefs, sides, outer = _memref_states(tracer, op), (Block(), Block()), tracer.block
    first_inside = next(tracer.plan.numbers)
    states: dict[int, Tensor] = {}
    for region, side in zip(op.regions, sides):
        with _inside(tracer, side):
            yielded = walk(tracer, region.block) if region.blocks else ()
            for position, value in enumerate(yielded):
                if position not in states and not _is_for_host(tracer, op, op.results[position]):
                    model = _as_tensor(tracer, op, value)
                    if any(symbol.detail.number > first_inside for symbol in find(Symbol, model.shape)):
                        raise refuse(
                            op, "the shapes of scf.if's results must be known before it; compute them there"
                        )
                    states[position] = tracer.memory(op, model.shape, model.element)
                    outer.steps.append(Allocate(states[position]))
            _finish(tracer, op, yielded, states, memrefs)
    outer.steps.append(Branch(op, condition, sides, _results(tracer, op, op.results, states)))
