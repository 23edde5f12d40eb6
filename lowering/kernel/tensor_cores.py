"""Rules for Hopper's MMAs: matrix descriptors, and one wgmma for each 64 rows and 32 bytes of K."""

from collections.abc import Sequence
from itertools import accumulate

from xdsl.ir import SSAValue

from ...dialects import mma, tile, warp
from ...hardware import wgmma
from ...hardware.architectures import VECTOR_BYTES, WARPGROUP
from ...hardware.mma_dtypes import MMA_DTYPES, is_fp8, is_transposable
from ...hardware.shared_layout import SWIZZLE_ROWS, byte_offset
from ...passes.analysis.flow import LOOPS, ancestors, is_inside
from ..emitter import Word
from ..numbers.division import divide
from ..numbers.elements import pack, unpack, word_of
from ..numbers.integers import Int
from ..statements import Register
from .walk import KernelWalk, Rules

_WORTH_A_BARRIER = 16  # Fewer instructions than this before a wait are only ring-buffer bookkeeping.
_FENCE = "wgmma.fence.sync.aligned"
_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}  # A descriptor's top two bits, for each swizzle width.
ADDRESS_MASK = 0x3FFFF  # Drops the block's rank in its cluster, which would spill into the next field.
_LEFT_REGISTERS = 4  # The registers of a left operand that one instruction reads.


class _Operand:
    """A shared tile as one operand of an MMA, with K along `k_axis`."""

    def __init__(self, walk: KernelWalk, op: mma.WgmmaOp, k_axis: int, group: Int, group_extent: int) -> None:
        """This warpgroup reads from `group * group_extent` along the other axis."""
        descriptor, other = (op.left, op.right) if k_axis else (op.right, op.left)
        assert isinstance(descriptor.owner, mma.DescriptorOp)
        self.emit, self.k_axis = walk.emit, k_axis
        self.type = type = tile.SharedType.of(descriptor.owner.shared)
        assert type.swizzle_atom is not None
        width, minor = type.swizzle_atom
        self.transposed = int(minor != k_axis)
        # The offsets to the next swizzle atom along the minor axis, and to the next eight rows. An unswizzled
        # MN-major operand swaps them.
        leading, stride = width * type.shape[1 - minor] // VECTOR_BYTES, SWIZZLE_ROWS * width // VECTOR_BYTES
        if self.transposed and width == VECTOR_BYTES:
            leading, stride = stride, leading
        start = ((walk.shared & ADDRESS_MASK) >> 4) + group * self._chunks(group_extent, 0)
        low = start + walk.place(descriptor) + (leading << 16)
        if _varies_in_loop(walk, op, other) and not _varies_in_loop(walk, op, descriptor):
            # ptxas would keep each descriptor of a loop-invariant operand in two registers throughout the
            # loop. Adding a zero that it cannot fold makes it recompute them in uniform registers.
            zero = walk.emit("shr.u32", walk.place(other).word(32), ADDRESS_MASK.bit_length())
            low += Int.within(walk.emit, zero, 0, 1)
        self.first = walk.emit("mov.b64", low.word(32), _SWIZZLE_CODES[width] << 30 | stride)

    def _chunks(self, across: int, k_offset: int) -> int:
        point = (across, k_offset) if self.k_axis else (k_offset, across)
        return (
            byte_offset(point, self.type.shape, tile.dtype_of(self.type).bytes, self.type.swizzle_atom)
            // VECTOR_BYTES
        )

    def descriptor(self, across: int, k_offset: int) -> Register:
        chunks = self._chunks(across, k_offset)
        return self.emit("add.s64", self.first, chunks) if chunks else self.first


def _varies_in_loop(walk: KernelWalk, op: mma.WgmmaOp, operand: SSAValue) -> bool:
    """Whether an operand is a shared tile that can differ in each iteration of the loop around `op`."""
    if not isinstance(operand.owner, mma.DescriptorOp) or walk.place(operand).constant is not None:
        return False
    loop = next((x for x in ancestors(op, warp.launch_of(op)) if isinstance(x, LOOPS)), None)
    return loop is not None and is_inside(operand.owner.shared, loop)


def lower_descriptor(walk: KernelWalk, op: mma.DescriptorOp) -> None:
    walk.values[op.result] = walk.place(op.shared)


def lower_wgmma(walk: KernelWalk, op: mma.WgmmaOp) -> None:
    emit, split, dtype = walk.emit, op.split, tile.dtype_of(op.right.type)
    column_group, row_group = divide(divide(walk.threads.warp, WARPGROUP)[0], split.row_groups)
    right = _Operand(walk, op, 0, column_group, split.columns)
    step = wgmma.K_BYTES // dtype.bytes * (2 if op.sparse else 1)
    k_offsets = range(0, right.type.shape[0], step)
    first, second = (MMA_DTYPES[tile.dtype_of(x.type).name] for x in (op.left, op.right))
    types, signs = f"{first.ptx_accumulator}.{first.ptx}.{second.ptx}", (1, 1) if dtype.is_float else ()

    left = None
    if isinstance(op.left.type, mma.DescriptorType):
        left = _Operand(walk, op, 1, row_group, wgmma.ROWS)
    majors = [x.transposed for x in (left, right) if x and is_transposable(dtype)]
    accumulators, fragments, positions = _register_operands(walk, op)
    launch = warp.launch_of(op)
    at_launch = walk.target.registers_per_thread(launch.warps.data * launch.resident_blocks)
    parts = _parts(split, accumulators, wgmma.widths(split.columns, not dtype.is_float, at_launch))
    for k, k_offset in enumerate(k_offsets):
        for (slab, column, width), earlier in parts.items():
            if left:
                a = [left.descriptor(slab * split.row_groups * wgmma.ROWS, k_offset)]
            else:
                a = fragments[(slab * len(k_offsets) + k) * _LEFT_REGISTERS :][:_LEFT_REGISTERS]
            opcode = f"wgmma.mma_async{'.sp' if op.sparse else ''}.sync.aligned.m64n{width}k{step}.{types}"
            # The metadata register, and which two lanes of each quad hold this step's metadata.
            word, selector = divmod(k, dtype.bytes)
            sparse = (positions[slab * len(positions) // split.slabs + word], selector) if positions else ()
            sources = (*a, right.descriptor(column, k_offset), *sparse, int(bool(earlier)), *signs, *majors)
            parts[slab, column, width] = emit.many(opcode, width // 2, *sources, into=earlier)
    registers, result = [x for part in parts.values() for x in part], tile.dtype_of(op.result.type)
    walk.define(op.result, [unpack(emit, [x], 0, result) for x in registers])


def _parts(
    split: wgmma.WgmmaSplit, accumulators: Sequence[Word], widths: Sequence[int]
) -> dict[tuple[int, int, int], Sequence[Word]]:
    """The accumulator registers that each instruction of a step updates, by (slab, first column, width)."""
    return {
        (slab, column, width): accumulators[(slab * split.columns + column) // 2 :][: width // 2]
        for slab in range(split.slabs)
        for column, width in zip(accumulate(widths, initial=0), widths)
    }


def _register_operands(
    walk: KernelWalk, op: mma.WgmmaOp
) -> tuple[list[Word], list[Register], list[Register]]:
    """The registers of the accumulator (none if it is zero), the left operand and its sparse metadata."""
    emit, before = walk.emit, len(walk.emit.statements)
    walk.settle()
    accumulators: list[Word] = []
    if op.accumulator:
        accumulator = walk.tile(op.accumulator)
        accumulators = [word_of(emit, x, accumulator.dtype, 32) for x in accumulator.elements()]
    fragments = positions = list[Register]()
    if op.sparse:
        fragments, positions = (packed(walk, part) for part in op.sparse.operands)
    elif isinstance(op.left.type, tile.RegType):
        fragments = packed(walk, op.left)
    if len(emit.statements) > before:
        emit.do(_FENCE)  # The program's own fence came before these registers were written.
    return accumulators if any(x != 0 for x in accumulators) else [], fragments, positions


def packed(walk: KernelWalk, value: SSAValue) -> list[Register]:
    held = walk.tile(value)
    return [walk.emit.register(word, 32) for word in pack(walk.emit, held.elements(), held.dtype)]


def lower_fence(walk: KernelWalk, op: mma.FenceOp) -> None:
    walk.settle()
    if isinstance(mma_op := op.next_op, mma.WgmmaOp) and is_fp8(tile.dtype_of(mma_op.right.type)):
        # Add the previous partial result to the f32 accumulator before this MMA reuses its registers.
        _scheduling_barrier(walk)
    walk.emit.do(_FENCE)


def _scheduling_barrier(walk: KernelWalk) -> None:
    """Emit one if much work follows the last wgmma. ptxas moves nothing across `pmevent`."""
    recent = walk.emit.statements[-_WORTH_A_BARRIER:]
    if sum(not x.form.opcode.startswith("wgmma") for x in recent) == _WORTH_A_BARRIER:
        walk.emit.do("pmevent", 0)


def lower_wait(walk: KernelWalk, op: mma.WaitOp) -> None:
    walk.settle()
    # Otherwise ptxas would hoist the wait above arithmetic that is meant to overlap the MMAs.
    _scheduling_barrier(walk)
    walk.emit.do("wgmma.wait_group.sync.aligned", op.pending.data)


RULES: Rules = {
    mma.DescriptorOp: lower_descriptor,
    mma.FenceOp: lower_fence,
    mma.WgmmaOp: lower_wgmma,
    mma.CommitOp: lambda walk, _: walk.emit.do("wgmma.commit_group.sync.aligned"),
    mma.WaitOp: lower_wait,
}
