"""Rules for the `mma` dialect: descriptors, and one wgmma for each slab of rows and 32 bytes of K."""

from collections.abc import Sequence
from itertools import accumulate, takewhile

from xdsl.ir import SSAValue

from ...dialects import mma, tile, warp
from ...dialects.location import refuse
from ...hardware import wgmma
from ...hardware.architectures import VECTOR_BYTES, WARPGROUP
from ...hardware.multiplicands import MULTIPLICANDS, is_fp8, is_transposable
from ...hardware.shared_layout import SWIZZLE_ROWS, byte_offset
from ...passes.analysis.flow import LOOPS, ancestors, is_inside, users
from ..emitter import Word
from ..numbers.division import divide
from ..numbers.elements import pack, unpack, word_of
from ..numbers.integers import Int
from .walk import Rules, Walk

_WORTH_PINNING = 16  # Instructions before a wait. Fewer are only the bookkeeping of a ring.
_FENCE = "wgmma.fence.sync.aligned"
_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}  # A descriptor's top two bits, for each width of panel.
ADDRESS_MASK = 0x3FFFF  # Drops the block's rank in its cluster, which would spill into the next field.
_LEFT_REGISTERS = 4  # Of a left operand in registers, for each instruction.


class _Operand:
    """A shared tile as one side of a product, whose K lies along `depth_axis`."""

    def __init__(self, walk: Walk, op: mma.WgmmaOp, depth_axis: int, group: Int, group_extent: int) -> None:
        """This warpgroup reads from `group * group_extent` along the other axis."""
        descriptor, other = (op.left, op.right) if depth_axis else (op.right, op.left)
        assert isinstance(descriptor.owner, mma.DescriptorOp)
        self.emit, self.depth_axis = walk.emit, depth_axis
        self.type = type = tile.SharedType.of(descriptor.owner.shared)
        assert type.panels is not None
        width, minor = type.panels
        self.transposed = int(minor != depth_axis)
        # The distances to the next panel and to the next eight rows. One form has them the other way round.
        leading, stride = width * type.shape[1 - minor] // VECTOR_BYTES, SWIZZLE_ROWS * width // VECTOR_BYTES
        if self.transposed and width == VECTOR_BYTES:
            leading, stride = stride, leading
        start = ((walk.shared & ADDRESS_MASK) >> 4) + group * self._chunks(group_extent, 0)
        low = start + walk.place(descriptor) + (leading << 16)
        if _changes(walk, op, other) and not _changes(walk, op, descriptor):
            # ptxas would keep each of a fixed operand's descriptors in two registers throughout the loop.
            # Adding a zero that it cannot see through makes it derive them afresh, in uniform registers.
            zero = walk.emit("shr.u32", walk.place(other).word(32), ADDRESS_MASK.bit_length())
            low += Int.within(walk.emit, zero, 0, 1)
        self.first = walk.emit("mov.b64", low.word(32), _SWIZZLE_CODES[width] << 30 | stride)

    def _chunks(self, across: int, depth: int) -> int:
        point = (across, depth) if self.depth_axis else (depth, across)
        return (
            byte_offset(point, self.type.shape, tile.format_of(self.type).bytes, self.type.panels)
            // VECTOR_BYTES
        )

    def descriptor(self, across: int, depth: int) -> SSAValue:
        chunks = self._chunks(across, depth)
        return self.emit("add.s64", self.first, chunks) if chunks else self.first


def _changes(walk: Walk, op: mma.WgmmaOp, operand: SSAValue) -> bool:
    """Whether an operand is a shared tile that each trip of the loop around `op` picks anew."""
    if not isinstance(operand.owner, mma.DescriptorOp) or walk.place(operand).constant is not None:
        return False
    loop = next((x for x in ancestors(op, warp.launch_of(op)) if isinstance(x, LOOPS)), None)
    return loop is not None and is_inside(operand.owner.shared, loop)


def lower_descriptor(walk: Walk, op: mma.DescriptorOp) -> None:
    walk.values[op.result] = walk.place(op.shared)


def lower_wgmma(walk: Walk, op: mma.WgmmaOp) -> None:
    emit, split, format = walk.emit, op.split, tile.format_of(op.right.type)
    column_group, row_group = divide(divide(walk.threads.warp, WARPGROUP)[0], split.row_groups)
    right = _Operand(walk, op, 0, column_group, split.columns)
    step = wgmma.DEPTH_BYTES // format.bytes * (2 if op.sparse else 1)
    depths = range(0, right.type.shape[0], step)
    first, second = (MULTIPLICANDS[tile.format_of(x.type).name] for x in (op.left, op.right))
    types, signs = f"{first.ptx_sum}.{first.ptx}.{second.ptx}", (1, 1) if format.is_float else ()

    left = None
    if isinstance(op.left.type, mma.DescriptorType):
        left = _Operand(walk, op, 1, row_group, wgmma.ROWS)
    majors = [x.transposed for x in (left, right) if x and is_transposable(format)]
    sums, fragments, positions = _register_operands(walk, op)
    at_launch = walk.target.registers_per_thread(warp.launch_of(op).warps.data)
    parts = _parts(split, sums, wgmma.widths(split.columns, not format.is_float, at_launch))
    for k, depth in enumerate(depths):
        for (slab, column, width), earlier in parts.items():
            if left:
                a = [left.descriptor(slab * split.row_groups * wgmma.ROWS, depth)]
            else:
                a = fragments[(slab * len(depths) + k) * _LEFT_REGISTERS :][:_LEFT_REGISTERS]
            opcode = f"wgmma.mma_async{'.sp' if op.sparse else ''}.sync.aligned.m64n{width}k{step}.{types}"
            # A register of positions, and which two lanes of each quad hold this step's.
            word, selector = divmod(k, format.bytes)
            sparse = (positions[slab * len(positions) // split.slabs + word], selector) if positions else ()
            sources = (*a, right.descriptor(column, depth), *sparse, int(bool(earlier)), *signs, *majors)
            parts[slab, column, width] = emit.many(opcode, width // 2, *sources, into=earlier)
    registers, result = [x for part in parts.values() for x in part], tile.format_of(op.result.type)
    walk.define(op.result, [unpack(emit, [x], 0, result) for x in registers])


def _parts(
    split: wgmma.Split, sums: Sequence[Word], widths: Sequence[int]
) -> dict[tuple[int, int, int], Sequence[Word]]:
    """The registers of the sum that each instruction of a step updates, by slab, first column and width."""
    return {
        (slab, column, width): sums[(slab * split.columns + column) // 2 :][: width // 2]
        for slab in range(split.slabs)
        for column, width in zip(accumulate(widths, initial=0), widths)
    }


def _register_operands(walk: Walk, op: mma.WgmmaOp) -> tuple[list[Word], list[SSAValue], list[SSAValue]]:
    """The accumulator, unless absent or zero; the left operand, if in registers; its positions, if any."""
    emit, last = walk.emit, walk.emit.block.last_op
    walk.settle()
    sums: list[Word] = []
    if op.accumulator:
        accumulator = walk.tile(op.accumulator)
        sums = [word_of(emit, x, accumulator.format, 32) for x in accumulator.elements()]
    fragments = positions = list[SSAValue]()
    if op.sparse:
        fragments, positions = (packed(walk, part) for part in op.sparse.operands)
    elif isinstance(op.left.type, tile.RegType):
        fragments = packed(walk, op.left)
    if emit.block.last_op is not last:
        emit.do(_FENCE)  # The program's own fence came before these registers were written.
    return sums if any(x != 0 for x in sums) else [], fragments, positions


def packed(walk: Walk, value: SSAValue) -> list[SSAValue]:
    held = walk.tile(value)
    return [walk.emit.register(word, 32) for word in pack(walk.emit, held.elements(), held.format)]


def lower_decompress(walk: Walk, op: tile.DecompressOp) -> None:
    """The product takes the parts. They are packed here, ahead of its fence."""
    if not all(isinstance(user, mma.WgmmaOp | mma.SyncOp) and user.sparse is op for user in users(op.result)):
        raise refuse(op, "only a product can take a sparse tile in its parts; run tile-expand-sparse first")
    for part in op.operands:
        packed(walk, part)


def lower_fence(walk: Walk, op: mma.FenceOp) -> None:
    walk.settle()
    if isinstance(product := op.next_op, mma.WgmmaOp) and is_fp8(tile.format_of(product.right.type)):
        _pin(walk)  # A promoted product must have been added before the next takes its registers.
    walk.emit.do(_FENCE)


def _work_under_products(walk: Walk) -> int:
    """How many instructions of this block follow the last one that concerns the tensor cores."""
    later = takewhile(
        lambda op: not getattr(op, "opcode", "").startswith("wgmma"), reversed(walk.emit.block.ops)
    )
    return sum(1 for _ in later)


def _pin(walk: Walk) -> None:
    """ptxas moves nothing across a profiler event, which takes one issue slot and does nothing else."""
    if _work_under_products(walk) >= _WORTH_PINNING:
        walk.emit.do("pmevent", 0)


def lower_wait(walk: Walk, op: mma.WaitOp) -> None:
    walk.settle()
    _pin(walk)  # Or ptxas would lift the wait above arithmetic that was meant to run under the products.
    walk.emit.do("wgmma.wait_group.sync.aligned", op.pending.data)


RULES: Rules = {
    mma.DescriptorOp: lower_descriptor,
    tile.DecompressOp: lower_decompress,
    mma.FenceOp: lower_fence,
    mma.WgmmaOp: lower_wgmma,
    mma.CommitOp: lambda walk, _: walk.emit.do("wgmma.commit_group.sync.aligned"),
    mma.WaitOp: lower_wait,
}
