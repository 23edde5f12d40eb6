"""Tracing a whole function.

Two `?` extents that an op needs to be equal should be one symbol, or their axes would not match. A walk finds
out only when it reaches the op, so the function is walked again with what was learnt, until nothing new is.
The same goes for an integer that a loop carries, which may turn out to be one that only kernels can know.
"""

from collections.abc import Sequence

from xdsl.dialects import cf, scf, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from ....dialects.levels import likely_extents
from ....dialects.upstream import linalg, tm_tensor
from ....dialects.upstream.shapes import element_of, shape_of
from ....hardware.architectures import MAX_EXTENT
from ..algebra.build import apply, negation
from ..algebra.nodes import INT, Node, Symbol, Tensor, Unknown, index
from ..algebra.rewrite import needs_kernel, replace
from ..plan import Plan, Require
from ..unnest import is_on_scalars
from . import composites, control, shaped
from .bodies import Checks, checked, evaluate, results_of, scalar_results
from .in_place import write_in_place
from .scalars import dtype_of
from .scatter import scatter
from .structured import structured
from .through_views import update_through_views
from .tracer import Equality, Memory, Tracer


def trace(function: FuncOp) -> Plan:
    equalities: dict[Symbol, Equality] = {}
    in_memory: set[SSAValue] = set()
    while True:
        tracer = Tracer(set(in_memory))
        arguments = _arguments(tracer, function, equalities)
        results = _walk(tracer, function.body.block)
        if not tracer.equalities and tracer.in_memory == in_memory:
            _finish(tracer, function, arguments, results)
            return tracer.plan
        equalities |= tracer.equalities
        in_memory = tracer.in_memory


def _arguments(
    tracer: Tracer, function: FuncOp, equalities: dict[Symbol, Equality]
) -> dict[SSAValue, Tensor]:
    """Bind the arguments, and give the memrefs among them. Their symbols are the same in every walk."""
    plan, memrefs = tracer.plan, {}
    resolved: dict[Node, Node] = {}
    likely = likely_extents(function)
    for position, value in enumerate(function.args):
        if not isinstance(value.type, TensorType | MemRefType):
            tracer.values[value] = symbol = tracer.symbol(dtype_of(function, value.type))
            plan.arguments.append(symbol)
            continue
        shape: list[Node] = []
        measures: dict[Symbol, tuple[int, bool]] = {}
        for axis, extent in enumerate(shape_of(value.type)):
            if extent != DYNAMIC_INDEX:
                shape.append(index(extent))
                continue
            symbol = Symbol(INT, Unknown(next(plan.numbers), 0, MAX_EXTENT, likely=next(likely)))
            measures[symbol] = axis, False
            if equality := equalities.get(symbol):
                (resolved[symbol],) = replace([equality.value], resolved)
                plan.block.steps.append(Require(apply("eq", symbol, resolved[symbol]), equality.complaint))
            else:
                tracer.extents[symbol] = position, axis
            shape.append(resolved.get(symbol, symbol))
        argument = tracer.memory(function, shape, element_of(value.type))
        argument.strides = strides = tuple(tracer.symbol() for _ in shape)
        measures |= {stride: (axis, True) for axis, stride in enumerate(strides)}
        plan.measures |= {symbol: (argument, *what) for symbol, what in measures.items()}
        plan.arguments.append(argument)
        tracer.values[value] = argument
        if isinstance(value.type, MemRefType):
            tracer.values[value] = Memory(value)
            tracer.contents[value] = memrefs[value] = argument
    return memrefs


def _finish(
    tracer: Tracer, function: FuncOp, memrefs: dict[SSAValue, Tensor], results: Sequence[SSAValue]
) -> None:
    plan, end = tracer.plan, function.body.block.last_op or function
    for value in results:
        result = tracer.values[value]
        if isinstance(result, Node) and not needs_kernel(result):
            plan.results.append(result)
            continue
        if isinstance(result, Node):
            result = tracer.define(end, (), value.type, lambda _, node=result: node)
        else:
            result = shaped.contents(tracer, end, value)
        given = (
            result.strides is not None or result in plan.constants or (memrefs and result in tracer.updates)
        )
        if given or result in plan.results:
            result = tracer.copy(end, result)  # Every result is a new array.
        plan.results.append(result)
    control.write_back(tracer, end, [(argument, tracer.contents[x]) for x, argument in memrefs.items()])
    update_through_views(tracer)
    write_in_place(tracer)


def _walk(tracer: Tracer, block: Block) -> Sequence[SSAValue]:
    *ops, end = block.ops
    for op in ops:
        _trace_op(tracer, op)
    return end.operands


def _is_loop_on_elements(tracer: Tracer, op: Operation) -> bool:
    """Whether it is a loop on scalars that reads tensors. One kernel can run it, rather than one per trip."""
    if not isinstance(op, scf.ForOp | scf.WhileOp) or not op.results or not is_on_scalars(op):
        return False
    for nested in op.walk():
        for value in (value for value in nested.operands if value in tracer.values):
            if isinstance(found := tracer.values[value], Node):
                if needs_kernel(found):
                    return True
            elif nested.name in ("tensor.extract", "memref.load"):
                body = shaped.contents(tracer, op, value).body
                if body is None or needs_kernel(body):
                    return True
    return False


def _in_one_kernel(tracer: Tracer, op: Operation) -> None:
    checks: Checks = []
    for value, node in zip(op.results, checked(results_of(tracer, op, (), checks), checks)):
        tracer.values[value] = tracer.read(tracer.define(op, (), value.type, lambda _, node=node: node), ())


def _trace_op(tracer: Tracer, op: Operation) -> None:
    on_arrays = not op.results or isinstance(op.results[0].type, TensorType | MemRefType)
    match op:
        case linalg.StructuredOp():
            structured(tracer, op)
        case linalg.SoftmaxOp():
            composites.softmax(tracer, op)
        case tm_tensor.AttentionOp():
            composites.attention(tracer, op)
        case tm_tensor.ScanOp():
            composites.scan(tracer, op)
        case tm_tensor.ScatterOp():
            scatter(tracer, op)
        case _ if _is_loop_on_elements(tracer, op):
            _in_one_kernel(tracer, op)
        case scf.WhileOp():
            control.while_loop(tracer, op, _walk)
        case scf.ForOp():
            control.loop(tracer, op, _walk)
        case scf.IfOp():
            control.branch(tracer, op, _walk)
        case scf.ExecuteRegionOp():
            tracer.values.update(zip(op.results, [tracer.values[x] for x in _walk(tracer, op.region.block)]))
        case cf.AssertOp():
            tracer.require(op, apply("or", negation(tracer.taken), tracer.scalar(op.arg)), op.msg.data)
        case tensor.PadOp():
            padding = op.region.block
            tracer.values[op.result] = shaped.pad(tracer, op, lambda at: evaluate(tracer, padding, at, at)[0])
        case _ if on_arrays and op.name in shaped.RULES:
            if (result := shaped.RULES[op.name](tracer, op)) is not None:
                tracer.values.update(zip(op.results, [result]))
        case _:
            tracer.values.update(zip(op.results, scalar_results(tracer, op)))
