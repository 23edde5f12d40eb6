"""Rules for the ops that compute in registers: constants, elementwise functions and rearrangements."""

from functools import cache, partial

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from ...dialects import mma, tile, warp
from ...dialects.builder import constant_of
from ...dialects.internals import operands_of
from ...dialects.levels import is_approximate
from ...dialects.location import refuse
from ...dialects.tile.moves import butterfly_masks, is_padding, picked_axis
from ...hardware.architectures import LANES
from ...hardware.dtypes import DType
from ..emitter import Word
from ..numbers.conversions import bitcast, convert
from ..numbers.elements import Element, Field, Rounded, constant, is_narrow, pack, unpack
from ..numbers.functions import DEPENDS_ON_PRECISION, FunctionEmitter
from ..numbers.precision import Precision, precision_of
from .threads import ALL_LANES
from .values import ThreadTile
from .walk import KernelWalk, Rules

_APPROXIMATE_NEEDS = {"div": Precision.APPROXIMATE, "exp2": Precision.NORMAL}


def lower_constant(walk: KernelWalk, op: arith.ConstantOp) -> None:
    if (value := constant_of(op.result)) is None or not tile.is_scalar(op.result.type):
        raise refuse(op, f"a kernel has no constants of type {op.result.type}; use a scalar and tile.splat")
    walk.define(op.result, [constant(walk.emit, value, tile.dtype_of(op.result.type))])


def lower_elementwise(walk: KernelWalk, op: Operation) -> None:
    """This is also the default rule, since elementwise ops come from several dialects."""
    if (name := tile.function_of(op)) is None:
        raise refuse(
            op, f"{op.name} has no lowering to PTX; run lower-to-async first, or use tile.elementwise"
        )
    emit, (result,), operands = walk.emit, op.results, list(map(walk.tile, operands_of(op)))
    if name in ("convert", "bitcast"):
        (source,), dtype = operands, tile.dtype_of(result.type)
        if name == "convert" and is_narrow(dtype):
            count, group = 4 // dtype.bytes, cache(partial(_narrowed, walk, source, dtype))
            return walk.defer(result, lambda i: group(i // count)[i % count], operands)
        change = convert if name == "convert" else bitcast
        return walk.defer(result, lambda i: change(emit, source[i], source.dtype, dtype), operands)
    on_tiles = isinstance(result.type, tile.RegType)
    shared = name == "div" and _is_repeated(op.operands[-1])
    precision = precision_of(result) if name in DEPENDS_ON_PRECISION else Precision.FULL
    if name in _APPROXIMATE_NEEDS and is_approximate(op):
        precision = _APPROXIMATE_NEEDS[name]
        if isinstance(op.parent_op(), tile.ReduceWithOp | tile.ScanWithOp):  # It runs for every element.
            on_tiles, shared = True, False
    function = FunctionEmitter(emit, name, operands[-1].dtype, walk.exact, on_tiles, shared, precision)
    walk.defer(result, lambda i: function(*[operand.at(i) for operand in operands]), operands)
    if name == "fma" and all(isinstance(x.owner, tile.BroadcastOp) for x in op.operands[:2]):
        # Evaluated lazily, a chain of outer products would keep all their factors live at once.
        walk.settle()


def _narrowed(walk: KernelWalk, source: ThreadTile, dtype: DType, register: int) -> list[Element]:
    """Round all the elements that share a register together, however they will be used.

    If an accumulator's elements are converted singly, ptxas pairs them itself, ahead of the wait for its
    wgmma.
    """
    count = 4 // dtype.bytes
    neighbours = range(register * count, min((register + 1) * count, len(source)))
    elements = [convert(walk.emit, source[i], source.dtype, dtype) for i in neighbours]
    if len(elements) == 1 or set(map(type, elements)) != {Rounded}:
        return elements
    (word,) = pack(walk.emit, elements, dtype)
    return [Field(word, position) for position in range(len(elements))]


def _is_repeated(value: SSAValue) -> bool:
    if isinstance(op := value.owner, tile.RelayoutOp | tile.ConvertOp | tile.SliceOp):
        return _is_repeated(op.source)
    return tile.is_scalar(value.type) or isinstance(op, tile.BroadcastOp | tile.SplatOp)


def lower_splat(walk: KernelWalk, op: tile.SplatOp) -> None:
    walk.define(op.result, [walk.tile(op.source)[0]] * tile.layout_of(op.result).elements)


def lower_iota(walk: KernelWalk, op: tile.IotaOp) -> None:
    holding, axis = walk.holding(op.result), op.axis.data
    walk.define(op.result, [holding.origin[axis].shifted(point[axis]) for point in holding.points])


def lower_rearrangement(walk: KernelWalk, op: Operation) -> None:
    if isinstance(op.results[0].type, tile.SharedType):  # The result is another view of the same bytes.
        walk.values[op.results[0]] = walk.place(op.operands[0])
        return
    if (sources := tile.register_sources(op)) is None:
        if isinstance(op, tile.SliceOp) and (axis := picked_axis(op)) is not None:
            return _lower_pick(walk, op, axis)
        if is_padding(op):
            return _lower_padding(walk, op)
        raise refuse(op, f"{op.name} moves elements between threads; send them through shared memory")
    operands = list(map(walk.tile, operands_of(op)))
    padding = constant(walk.emit, 0, operands[0].dtype)

    def element(index: int) -> Element:
        source = sources[index]
        return padding if source is None else operands[source[0]][source[1]]

    walk.defer(op.results[0], element, operands)


def _lower_pick(walk: KernelWalk, op: tile.SliceOp, axis: int) -> None:
    """Lower a slice of one position: every lane takes the elements from the lane that holds it."""
    source, holding, position = walk.tile(op.source), walk.holding(op.source), op.at.data[axis]
    layout = holding.layout
    bits = {1 << i: bit for i, bit in enumerate(layout.lane_bits()) if bit.axis == axis}
    lane = sum(weight for weight, bit in bits.items() if position // bit.stride % 2)
    holder = ((walk.threads.lane & LANES - 1 - sum(bits)) + lane).word(32)
    offset = sum(position // d.stride % d.extent * d.stride for d in layout.reg if d.axis == axis)
    held = [source[index] for index, point in enumerate(holding.points) if point[axis] == offset]
    walk.define(op.result, [shuffle(walk, x, source.dtype, holder, "idx") if bits else x for x in held])


def _lower_padding(walk: KernelWalk, op: Operation) -> None:
    (source, fill), holding = map(walk.tile, op.operands), walk.holding(op.operands[0])
    select = FunctionEmitter(walk.emit, "select", source.dtype)
    walk.defer(op.results[0], lambda i: select(holding.real(i), source[i], fill[0]), [source])


def lower_butterfly(walk: KernelWalk, op: tile.ButterflyOp) -> None:
    if (masks := butterfly_masks(op)) is None:
        raise refuse(op, "tile.butterfly pairs elements of different warps; run tile-stage-exchanges first")
    (own, lanes), source, axis = masks, walk.tile(op.source), op.axis.data
    held = {point: index for index, point in enumerate(walk.holding(op.source).points)}
    partners = [source[held[(*x[:axis], x[axis] ^ own, *x[axis + 1 :])]] for x in held]
    walk.define(op.result, [shuffle(walk, x, source.dtype, lanes) if lanes else x for x in partners])


def lower_extract(walk: KernelWalk, op: tile.ExtractOp) -> None:
    """Every lane holds the element, but ptxas knows that a value is uniform only if a shuffle produced it.

    Under control flow that it believes to be divergent, ptxas serialises wgmma instructions.
    """
    lower_rearrangement(walk, op)
    if any(isinstance(inner, mma.WgmmaOp) for inner in warp.role_of(op).walk()):
        scalar = walk.tile(op.result)
        walk.define(op.result, [shuffle(walk, scalar[0], scalar.dtype, 0, "idx")])


def shuffle(walk: KernelWalk, element: Element, dtype: DType, lane: Word, mode: str = "bfly") -> Element:
    words = pack(walk.emit, [element], dtype)
    others = [walk.emit(f"shfl.sync.{mode}.b32", word, lane, LANES - 1, ALL_LANES) for word in words]
    return unpack(walk.emit, others, 0, dtype)


RULES: Rules = {
    Operation: lower_elementwise,
    arith.ConstantOp: lower_constant,
    tile.SplatOp: lower_splat,
    tile.IotaOp: lower_iota,
    **dict.fromkeys(tile.REARRANGEMENTS, lower_rearrangement),
    tile.ExtractOp: lower_extract,
    tile.ButterflyOp: lower_butterfly,
}
