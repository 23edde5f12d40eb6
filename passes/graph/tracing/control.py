"""Loops and branches around whole tensors. They stay loops and branches, in the host plan.

Integers that they carry or give are the plan's scalars. Everything else lives in memory that is allocated
before the op and written in place at the end of its regions.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import memref, scf
from xdsl.dialects.builtin import MemRefType, TensorType
from xdsl.ir import Block as IRBlock
from xdsl.ir import Operation, SSAValue

from ....dialects.location import refuse
from ..algebra.build import convert, read
from ..algebra.integers import at_least_zero, bounds
from ..algebra.nodes import INT, ZERO, Node, Symbol, Tensor, known
from ..algebra.rewrite import find
from ..plan import Allocate, Block, Branch, Loop
from .scalars import format_of
from .shaped import contents
from .tracer import Memory, Tracer

Walk = Callable[[Tracer, IRBlock], Sequence[SSAValue]]
"""Traces a block's ops, and gives what its terminator hands on."""


def write_back(tracer: Tracer, op: Operation, target: Tensor, new: Tensor) -> None:
    """Have `target`'s memory hold `new`. If that is `target` with a slice changed, write only the slice."""
    if new is target:
        return
    tracer.require_equal(op, new.shape, target.shape, "what it hands on must keep its shape")
    whole, part, place = tracer.patches.get(new, (None, new, None))
    if whole is not target:
        part, place = new, None
    result = tracer.copy(op, part)
    if ZERO not in (*result.shape, *target.shape):
        tracer.block.kept.add(result)
        tracer.block.places[result] = read(target, place.locate(result.indices) if place else result.indices)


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
        if nested.dialect_name() in ("linalg", "tm_tensor"):
            targets = [
                x for x in getattr(nested, "outputs", nested.operands[1:]) if isinstance(x.type, MemRefType)
            ]
        for value in targets:
            while value not in tracer.values and isinstance(value.owner, Operation) and value.owner.operands:
                value = value.owner.operands[0]
            if isinstance(found := tracer.values.get(value), Memory):
                roots[found.root] = None
    return list(roots)


def _is_for_host(op: Operation, value: SSAValue) -> bool:
    if isinstance(value.type, MemRefType):
        raise refuse(op, f"{op.name} cannot hand on a memref; allocate it before the op and write to it")
    return not isinstance(value.type, TensorType) and not format_of(op, value.type).is_float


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
    write_back(tracer, op, state, first)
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
    for position, state in states.items():
        write_back(tracer, op, state, _as_tensor(tracer, op, yielded[position]))
    for root, state in memrefs.items():
        write_back(tracer, op, state, tracer.contents[root])
    scalars = [tracer.scalar(value) for position, value in enumerate(yielded) if position not in states]
    tracer.block.yields = tuple(tracer.for_host(op, node, "an integer result") for node in scalars)


def _results(
    tracer: Tracer, op: Operation, values: Sequence[SSAValue], states: dict[int, Tensor]
) -> tuple[Symbol, ...]:
    symbols: list[Symbol] = []
    for position, value in enumerate(values):
        if position in states:
            _bind(tracer, value, states[position])
        else:
            symbols.append(tracer.symbol(format_of(op, value.type)))
            tracer.values[value] = symbols[-1]
    return tuple(symbols)


def loop(tracer: Tracer, op: scf.ForOp, walk: Walk) -> None:
    start, stop, step = (
        convert(tracer.for_host(op, tracer.scalar(x), "a bound"), INT) for x in op.operands[:3]
    )
    tracer.require(op, at_least_zero(step - 1), "the step of scf.for must be positive")
    on_host = [_is_for_host(op, value) for value in op.iter_args]
    firsts = [
        tracer.for_host(op, tracer.scalar(x), "an integer") for x, host in zip(op.iter_args, on_host) if host
    ]
    states = {
        position: _initialised(tracer, op, _as_tensor(tracer, op, value))
        for position, value in enumerate(op.iter_args)
        if not on_host[position]
    }
    memrefs, body, (own, *arguments) = _memref_states(tracer, op), Block(), op.body.block.args
    counter = tracer.symbol(INT, bounds(start)[0], max(bounds(start)[0], bounds(stop)[1]))
    tracer.values[own] = convert(counter, format_of(op, own.type))
    carried = _results(tracer, op, arguments, states)
    with _inside(tracer, body):
        _finish(tracer, op, walk(tracer, op.body.block), states, memrefs)
    results = _results(tracer, op, op.results, states)
    tracer.block.steps.append(Loop(op, counter, (start, stop, step), carried, tuple(firsts), body, results))


def branch(tracer: Tracer, op: scf.IfOp, walk: Walk) -> None:
    condition = tracer.for_host(op, tracer.scalar(op.cond), "the condition")
    if known(condition) is not None:
        for block in op.regions[1 - known(condition)].blocks:
            tracer.values.update(zip(op.results, [tracer.values[value] for value in walk(tracer, block)]))
        return
    memrefs, sides, outer = _memref_states(tracer, op), (Block(), Block()), tracer.block
    first_inside = next(tracer.plan.numbers)
    states: dict[int, Tensor] = {}
    for region, side in zip(op.regions, sides):
        with _inside(tracer, side):
            yielded = walk(tracer, region.block) if region.blocks else ()
            for position, value in enumerate(yielded):
                if position not in states and not _is_for_host(op, value):
                    model = _as_tensor(tracer, op, value)
                    if any(symbol.detail.number > first_inside for symbol in find(Symbol, model.shape)):
                        raise refuse(
                            op, "the shapes of scf.if's results must be known before it; compute them there"
                        )
                    states[position] = tracer.memory(op, model.shape, model.element)
                    outer.steps.append(Allocate(states[position]))
            _finish(tracer, op, yielded, states, memrefs)
    outer.steps.append(Branch(op, condition, sides, _results(tracer, op, op.results, states)))
