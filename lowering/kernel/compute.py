"""Rules for the ops that compute in registers: elementwise functions, rearrangements and reductions."""

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from ...dialects import mma, tile, warp
from ...dialects.builder import constant_of
from ...dialects.definition import number_or
from ...dialects.location import refuse
from ...dialects.tile.functions import identity
from ...hardware.architectures import LANES
from ...hardware.formats import FORMATS, Format
from ...hardware.layout import Digit, Layout, offsets, renaming
from ..numbers.conversions import bitcast, convert
from ..numbers.elements import Element, Rounded, constant, is_narrow, pack, unpack
from ..numbers.functions import Function
from .threads import ALL_LANES
from .values import Tile
from .walk import Rules, Walk

_CHAINS = 4  # Independent running folds in a thread: enough to cover the latency of an addition.


def lower_constant(walk: Walk, op: arith.ConstantOp) -> None:
    if (value := constant_of(op.result)) is None or not tile.is_scalar(op.result.type):
        raise refuse(op, f"a kernel has no constants of type {op.result.type}; use a scalar and tile.splat")
    walk.define(op.result, [constant(walk.emit, value, tile.format_of(op.result.type))])


def lower_elementwise(walk: Walk, op: Operation) -> None:
    """Also the rule of last resort, since elementwise ops come from several dialects."""
    if (name := tile.function_of(op)) is None:
        raise refuse(
            op, f"{op.name} has no lowering to PTX; run lower-to-async first, or use tile.elementwise"
        )
    emit, (result,), operands = walk.emit, op.results, [walk.tile(operand) for operand in op.operands]
    if name in ("convert", "bitcast"):
        (source,), format = operands, tile.format_of(result.type)
        if name == "convert" and is_narrow(format):
            return walk.defer(result, lambda i: _narrowed(walk, source, format, i), operands)
        change = convert if name == "convert" else bitcast
        return walk.defer(result, lambda i: change(emit, source[i], source.format, format), operands)
    on_tiles = isinstance(result.type, tile.RegType)
    function = Function(emit, name, operands[-1].format, walk.exact, on_tiles, _is_repeated(op.operands[-1]))
    walk.defer(result, lambda i: function(*[operand.at(i) for operand in operands]), operands)
    if name == "fma" and all(isinstance(x.owner, tile.BroadcastOp) for x in op.operands[:2]):
        walk.settle()  # Element by element, a run of outer products would hold the factors of them all.


def _narrowed(walk: Walk, source: Tile, format: Format, index: int) -> Element:
    """Round a register's worth of neighbours together, however they will be used.

    Given single conversions of an accumulator, ptxas pairs them itself, ahead of the wait for its wgmma.
    """
    position, count = index % (4 // format.bytes), 4 // format.bytes
    neighbours = range(index - position, min(index - position + count, len(source)))
    elements = [convert(walk.emit, source[i], source.format, format) for i in neighbours]
    if len(elements) == 1 or not all(isinstance(x, Rounded) for x in elements):
        return elements[position]
    return unpack(walk.emit, pack(walk.emit, elements, format), position, format)


def _is_repeated(value: SSAValue) -> bool:
    if isinstance(op := value.owner, tile.RelayoutOp | tile.ConvertOp | tile.SliceOp):
        return _is_repeated(op.source)
    return tile.is_scalar(value.type) or isinstance(op, tile.BroadcastOp | tile.SplatOp)


def lower_splat(walk: Walk, op: tile.SplatOp) -> None:
    walk.define(op.result, [walk.tile(op.source)[0]] * tile.layout_of(op.result).elements)


def lower_iota(walk: Walk, op: tile.IotaOp) -> None:
    holding, axis = walk.holding(op.result), op.axis.data
    walk.define(op.result, [holding.origin[axis].shifted(point[axis]) for point in holding.points])


def lower_rearrangement(walk: Walk, op: Operation) -> None:
    if isinstance(op.results[0].type, tile.SharedType):  # The same bytes, seen anew.
        walk.values[op.results[0]] = walk.place(op.operands[0])
        return
    if (sources := tile.register_sources(op)) is None:
        raise refuse(op, f"{op.name} moves elements between threads; send them through shared memory")
    operands = [walk.tile(operand) for operand in op.operands]
    padding = constant(walk.emit, 0, operands[0].format)

    def element(index: int) -> Element:
        source = sources[index]
        return padding if source is None else operands[source[0]][source[1]]

    walk.defer(op.results[0], element, operands)


def lower_extract(walk: Walk, op: tile.ExtractOp) -> None:
    """Every lane holds the element, but ptxas knows that only of a shuffle's result. Under control flow that
    it takes to diverge, it would serialise the products."""
    lower_rearrangement(walk, op)
    if any(isinstance(inner, mma.WgmmaOp) for inner in warp.role_of(op).walk()):
        scalar = walk.tile(op.result)
        walk.define(op.result, [_exchange(walk, scalar[0], scalar.format, 0, "idx")])


def lower_reduce(walk: Walk, op: tile.ReduceOp) -> None:
    """Fold each thread's registers, then exchange the results between lanes. Narrow floats fold in f32."""
    emit, source, axis = walk.emit, walk.tile(op.source), op.axis.data
    kept = Digit(number_or(op.groups, 1), axis, number_or(op.every, 1))
    holding, shape = walk.holding(op.source), tile.shape_of(op.result.type)
    reduced = holding.layout.reduced(axis, kept)
    order = renaming(reduced, tile.layout_of(op.result), shape, shape)
    if (
        order is None
        or reduced.covers(axis) != kept.extent
        or any(d.axis == axis and d != kept for d in holding.layout.warp)
    ):
        raise refuse(
            op, "tile.reduce folds across warps or changes layout; keep the warps' digit with `groups`"
        )

    format = FORMATS["f32"] if is_narrow(source.format) else source.format
    combine, select = Function(emit, op.function.data, format), Function(emit, "select", format)
    neutral = constant(emit, identity(op.function.data, format.kind, format.bytes), format)
    places = {point: place for place, point in enumerate(offsets(reduced.reg, len(shape)))}
    chains: list[list[Element]] = [[] for _ in places]
    width = max(1, _CHAINS // len(places))
    for index, point in enumerate(holding.points):
        if (real := holding.real(index)) == 0:
            continue
        element = select(real, convert(emit, source[index], source.format, format), neutral)
        group = point[axis] // kept.stride % kept.extent if kept in holding.layout.reg else 0
        chain = chains[places[(*point[:axis], group, *point[axis + 1 :])]]
        chain.append(combine(chain.pop(0), element) if len(chain) == width else element)
    for chain in chains:
        while len(chain) > 1:
            chain.append(combine(chain.pop(0), chain.pop(0)))
    totals = [chain[0] if chain else neutral for chain in chains]
    for distance in _lane_distances(holding.layout, axis, kept):
        totals = [combine(total, _exchange(walk, total, format, distance)) for total in totals]
    results = [neutral if place is None else totals[place] for place in order]
    walk.define(op.result, [convert(emit, total, format, source.format) for total in results])


def _lane_distances(layout: Layout, axis: int, kept: Digit) -> list[int]:
    """The bits of a lane's number that step along the folded axis."""
    distances: list[int] = []
    weight = 1
    for digit in layout.lane:
        if digit.axis == axis and digit != kept:
            distances += [weight << bit for bit in range(digit.extent.bit_length() - 1)]
        weight *= digit.extent
    return distances


def _exchange(walk: Walk, element: Element, format: Format, lane: int, mode: str = "bfly") -> Element:
    words = pack(walk.emit, [element], format)
    others = [walk.emit(f"shfl.sync.{mode}.b32", word, lane, LANES - 1, ALL_LANES) for word in words]
    return unpack(walk.emit, others, 0, format)


RULES: Rules = {
    Operation: lower_elementwise,
    arith.ConstantOp: lower_constant,
    tile.SplatOp: lower_splat,
    tile.IotaOp: lower_iota,
    tile.ReduceOp: lower_reduce,
    **dict.fromkeys(tile.REARRANGEMENTS, lower_rearrangement),
    tile.ExtractOp: lower_extract,
}
