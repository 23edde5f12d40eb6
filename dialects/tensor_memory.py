"""Blackwell's part of the `mma` dialect. Its tensor cores keep their accumulators in tensor memory.

Every access to tensor memory is asynchronous. One thread starts MMAs, and `mma.signal` arrives at a barrier
when they have completed. Warps load and store, and `mma.complete` waits for those accesses. A barrier that
passes tensor memory between threads needs `mma.order before` ahead of it and `mma.order after` behind it.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import StringAttr, UnitAttr, i1, i32
from xdsl.ir import SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import MemoryAllocEffect, MemoryReadEffect, MemoryWriteEffect

from ..hardware import tcgen05, wgmma
from ..hardware.architectures import WARPGROUP
from ..hardware.block_formats import ATOM_ROWS, ATOM_SHAPE, BLOCK_FORMATS, BlockFormat
from ..hardware.shared_layout import SwizzleAtom
from .definition import Number, Op, Word, define, flag, number, number_or, require, require_choice
from .mbarrier import BarrierOp
from .tile import RegType, SharedType, dtype_of
from .tile.types import Shaped, define_shaped
from .warp import RoleOp, launch_of, require_pair, role_of


@define_shaped
class TensorType(Shaped[int, None]):
    """A tile in tensor memory: an accumulator of 32-bit elements, or a left operand packed in 32-bit cells.

    !mma.tensor<128x256xf32>
    """

    name = "mma.tensor"

    @property
    def cells(self) -> int:
        """The columns that one row takes."""
        return self.shape[1] * dtype_of(self).bytes // tcgen05.CELL_BYTES

    @property
    def pitch(self) -> int:
        """The distance in columns from one group of 128 rows to the next."""
        return self.cells + -self.cells % tcgen05.COLUMN_ALIGNMENT

    @property
    def columns(self) -> int:
        return -(-self.shape[0] // tcgen05.LANES) * self.pitch

    def verify(self) -> None:
        self.verify_tile()
        size = dtype_of(self).bytes
        whole = self.rank == 2 and not (self.shape[0] % wgmma.ROWS or self.shape[1] * size % wgmma.K_BYTES)
        require(
            whole and size in (2, tcgen05.CELL_BYTES),
            f"tensor memory holds 16- or 32-bit tiles with a multiple of {wgmma.ROWS} rows, "
            f"each of a multiple of {wgmma.K_BYTES} bytes",
        )


class TensorMemoryOp(Op):
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        launch_of(self)


class ReservationOp(TensorMemoryOp):
    columns = prop_def(Number)
    pair = opt_prop_def(UnitAttr)

    def verify_(self) -> None:
        super().verify_()
        require_pair(self, self.pair)
        require(self.columns.data in tcgen05.RESERVATIONS, f"takes one of {tcgen05.RESERVATIONS} columns")
        role = role_of(self)
        require(not (isinstance(role, RoleOp) and role.single), "needs a whole warp, not a `single` role")


@define
class ReserveOp(ReservationOp):
    """One warp of the role allocates the block's tensor memory, and writes its address to `mailbox`.

    A block does this once. With `pair`, both blocks of the pair do it, after a cluster barrier.

        mma.reserve %mailbox columns 128 by 0
    """

    name = "mma.reserve"
    mailbox = operand_def(SharedType)
    warp = prop_def(Number)
    assembly_format = "$mailbox `columns` $columns `by` $warp (`pair` $pair^)?"

    def __init__(self, mailbox: SSAValue, columns: int, warp: int, pair: bool = False) -> None:
        properties = {"columns": Number(columns), "warp": Number(warp), "pair": flag(pair)}
        super().__init__(operands=[mailbox], properties=properties)

    def verify_(self) -> None:
        super().verify_()
        require(self.mailbox.type == MAILBOX, f"needs a {MAILBOX} as its mailbox")
        require(self.warp.data < role_of(self).warps.data, "names a warp that its role does not have")


MAILBOX = SharedType((1,), i32)


@define
class BaseOp(TensorMemoryOp):
    """Every thread reads the address that `mma.reserve` wrote to `mailbox`. Synchronise first.

    %base = mma.base %mailbox
    """

    name = "mma.base"
    mailbox = operand_def(MAILBOX)
    result = result_def(i32)
    traits = traits_def(MemoryReadEffect())
    assembly_format = "$mailbox"

    def __init__(self, mailbox: SSAValue) -> None:
        super().__init__(operands=[mailbox], result_types=[i32])


@define
class AllocOp(TensorMemoryOp):
    """A buffer in tensor memory with one or more slots. `async-allocate-tensor-memory` assigns its columns.

    %sums = mma.alloc "sums" slots 2 at %base offset 0 : !mma.tensor<64x64xf32>
    """

    name = "mma.alloc"
    base = opt_operand_def(i32)
    label = prop_def(StringAttr)
    slots = opt_prop_def(Number)
    offset = opt_prop_def(Number)
    result = result_def(TensorType)
    traits = traits_def(MemoryAllocEffect())
    assembly_format = "$label (`slots` $slots^)? (`at` $base^)? (`offset` $offset^)? `:` type($result)"

    def __init__(self, label: str, type: TensorType, slots: int = 1) -> None:
        properties = {"label": StringAttr(label), "slots": number(slots if slots != 1 else None)}
        super().__init__(operands=[None], result_types=[type], properties=properties)

    @property
    def columns(self) -> int:
        return number_or(self.slots, 1) * TensorType.of(self.result).columns

    def verify_(self) -> None:
        super().verify_()
        require(number_or(self.slots, 1) > 0, "needs at least one slot")
        require((self.base is None) == (self.offset is None), "takes both `at` and `offset`, or neither")
        require(
            number_or(self.offset, 0) % tcgen05.COLUMN_ALIGNMENT == 0,
            f"needs an offset that is a multiple of {tcgen05.COLUMN_ALIGNMENT}",
        )


def alloc_of(buffer: SSAValue) -> AllocOp:
    require(isinstance(buffer.owner, AllocOp), "needs the result of an mma.alloc")
    assert isinstance(buffer.owner, AllocOp)
    return buffer.owner


class SlotAccess(TensorMemoryOp):
    buffer = operand_def(TensorType)
    slot = operand_def(i32)

    def verify_(self) -> None:
        super().verify_()
        alloc_of(self.buffer)


class TransferOp(SlotAccess):
    """A transfer between a slot and the role's registers. Each warp has its own tensor memory lanes."""

    @property
    def held(self) -> SSAValue:
        raise NotImplementedError

    @property
    def split(self) -> wgmma.WgmmaSplit:
        (m, n), warps = TensorType.of(self.buffer).shape, role_of(self).warps.data
        split = tcgen05.split(m, n, warps)
        require(
            split, f"cannot share {m}x{n} among {warps} warps; use {WARPGROUP} for each {wgmma.ROWS} rows"
        )
        assert split is not None
        return split

    def verify_(self) -> None:
        super().verify_()
        role, held, tile = role_of(self), RegType.of(self.held), TensorType.of(self.buffer)
        whole = not isinstance(role, RoleOp) or (role.first_warp % WARPGROUP == 0 and not role.single)
        require(whole, f"needs a role that starts at a multiple of {WARPGROUP} warps and is not `single`")
        require((held.shape, held.element) == (tile.shape, tile.element), f"moves a whole {tile}")
        require(held.layout in (None, self.split.layout), f"needs the layout <{self.split.layout}>")


@define
class StoreOp(TransferOp):
    """Start writing a register tile to a slot.

    mma.store %sum, %sums[%slot]
    """

    name = "mma.store"
    value = operand_def(RegType)
    assembly_format = "$value `,` $buffer `[` $slot `]`"

    def __init__(self, value: SSAValue, buffer: SSAValue, slot: SSAValue) -> None:
        super().__init__(operands=[buffer, slot, value])

    @property
    def held(self) -> SSAValue:
        return self.value


def scales_type(atoms: int) -> TensorType:
    """The type of a buffer that holds this many atoms of scales."""
    columns = atoms * tcgen05.ATOM_COLUMNS
    return TensorType((tcgen05.LANES, columns + -columns % tcgen05.COLUMN_ALIGNMENT), i32)


@define
class CopyOp(TensorMemoryOp):
    """One thread starts copying block scales from shared to tensor memory, in order with its MMAs.

    Each shared tile holds the scale atoms for 128 rows, one below the other. `pair` must match the MMAs.

        mma.copy (%atoms) into %scales
    """

    name = "mma.copy"
    buffer = operand_def(TensorType)
    sources = var_operand_def(SharedType)
    pair = opt_prop_def(UnitAttr)
    assembly_format = "` ` `(` $sources `)` `into` $buffer (`pair` $pair^)?"

    def __init__(self, sources: Sequence[SSAValue], buffer: SSAValue) -> None:
        super().__init__(operands=[buffer, sources])

    @property
    def atoms(self) -> int:
        """The number of scale atoms in each shared tile."""
        return SharedType.of(self.sources[0]).shape[0] // ATOM_SHAPE[0]

    def verify_(self) -> None:
        super().verify_()
        require_pair(self, self.pair)
        alloc_of(self.buffer)
        require(len({x.type for x in self.sources}) == 1, "needs shared tiles of one type")
        tile, (lines, size) = SharedType.of(self.sources[0]), ATOM_SHAPE
        whole = tile.shape == (self.atoms * lines, size) and tile.swizzle_atom == SwizzleAtom(size, 1)
        require(
            whole and dtype_of(tile).name == "ui8", f"needs {lines}x{size} ui8 atoms, in panels of {size}"
        )
        _require_room(self.buffer, self.atoms * len(self.sources))


def _require_room(buffer: SSAValue, atoms: int) -> None:
    require(buffer.type == scales_type(atoms), f"needs a {scales_type(atoms)} for {atoms} atoms of scales")


@define
class Tcgen05Op(SlotAccess):
    """One thread starts `left @ right` into a slot. If `plus` is true, it adds to the slot's contents.

    The right operand is a swizzled shared tile. The left is either another such tile, or slot 0 of a 16-bit
    buffer in tensor memory.

    With `pair`, two blocks cooperate (`cta_group::2`) and only the even one runs this op. Each block has its
    own left operand and accumulator, and holds half of the right operand's columns.

    Block-scaled operands are ui8 codes. Each has a format and a buffer that holds all its scales, as in
    `scaled nvfp4 nvfp4 by %a, %b`.

    With `e5m2 %left, %right`, each operand's 8-bit floats are read as e5m2 if its flag is true, and else as
    e4m3, whichever of the two its type names.

        mma.tcgen05 %shared, %shared into %sums[%slot] plus %true
    """

    name = "mma.tcgen05"
    left = operand_def(SharedType | TensorType)
    right = operand_def(SharedType)
    adds = opt_operand_def(i1)
    scales = var_operand_def(TensorType)
    e5m2 = var_operand_def(i1)
    left_format = opt_prop_def(Word)
    right_format = opt_prop_def(Word)
    pair = opt_prop_def(UnitAttr)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    assembly_format = (
        "$left `,` $right `into` $buffer `[` $slot `]` (`plus` $adds^)? "
        "(`scaled` $left_format^ $right_format `by` $scales)? (`e5m2` $e5m2^)? (`pair` $pair^)?"
    )

    def __init__(
        self,
        left: SSAValue,
        right: SSAValue,
        buffer: SSAValue,
        slot: SSAValue,
        adds: SSAValue | None = None,
        scales: Sequence[SSAValue] = (),
        formats: Sequence[Word] = (),
    ) -> None:
        super().__init__(
            operands=[buffer, slot, left, right, adds, scales, ()],
            properties=dict(zip(("left_format", "right_format"), formats)),
        )

    def choose_formats(self, e5m2: Sequence[SSAValue]) -> None:
        groups = [self.buffer, self.slot, self.left, self.right, self.adds, self.scales, e5m2]
        chosen = self.build(operands=groups)
        self.operands, self.properties = chosen.operands, self.properties | chosen.properties
        chosen.erase()

    @property
    def formats(self) -> list[BlockFormat]:
        """The formats of the two operands, if they are block-scaled."""
        return [BLOCK_FORMATS[word.data] for word in (self.left_format, self.right_format) if word]

    def _verify_scaled(self) -> None:
        for word in filter(None, (self.left_format, self.right_format)):
            require_choice(word, BLOCK_FORMATS)
        require(len(self.formats) == len(self.scales) == 2, "needs a format and scales for each operand")
        (left, right), accumulator = self.formats, TensorType.of(self.buffer)
        require(left.kind == right.kind, "mixes only 8- and 6-bit block-scaled formats")
        codes = all(dtype_of(x.type).name == "ui8" for x in (self.left, self.right))
        require(codes and not any(self.transposed), "needs ui8 codes in shared panels along K")
        (m, n), (atoms, spare) = accumulator.shape, divmod(SharedType.of(self.left).shape[1], left.atom_bytes)
        fits = m == ATOM_ROWS and n in (ATOM_ROWS, 2 * ATOM_ROWS) and dtype_of(accumulator).name == "f32"
        require(
            fits, "needs an f32 accumulator of 128 rows, and of 128 or 256 columns, for block-scaled operands"
        )
        require(not spare, f"needs a multiple of {left.atom_bytes} bytes of K")
        for buffer, rows in zip(self.scales, (m, n)):
            alloc_of(buffer)
            _require_room(buffer, atoms * rows // ATOM_ROWS)

    @property
    def blocks(self) -> int:
        return tcgen05.PAIR if self.pair else 1

    @property
    def width(self) -> int:
        """The N of each instruction: the largest divisor of the accumulator's N that takes whole panels."""
        right, n = SharedType.of(self.right), TensorType.of(self.buffer).shape[1]
        assert right.swizzle_atom is not None
        atom_width = right.swizzle_atom.width // dtype_of(right).bytes if right.minor == 1 else 1
        widths = range(wgmma.MAX_COLUMNS, 0, -wgmma.COLUMN_STEP)
        return next(
            (width for width in widths if n % width == 0 and (width == n or width % atom_width == 0)), 0
        )

    def verify_(self) -> None:
        super().verify_()
        require_pair(self, self.pair)
        left, right, accumulator = self.left.type, SharedType.of(self.right), TensorType.of(self.buffer)
        assert isinstance(left, SharedType | TensorType)
        for tile in (x for x in (left, right) if isinstance(x, SharedType)):
            require(tile.swizzle_atom, "needs shared tiles in panels, such as `panels 128 along 1`")
        (m, n), k = accumulator.shape, left.shape[1]
        shapes = (m, k), (k, n // self.blocks)
        require((left.shape, right.shape) == shapes, f"needs operands of shapes {shapes[0]} and {shapes[1]}")
        require(
            not self.e5m2 or (len(self.e5m2) == 2 and dtype_of(right).name in tcgen05.FP8_FORMATS),
            "takes `e5m2` only for 8-bit floats, with a flag for each operand",
        )
        if self.scales or self.left_format or self.right_format:
            self._verify_scaled()
        else:
            self._verify_dtypes()
            self._verify_instruction_shape()

    def _verify_dtypes(self) -> None:
        left, right, accumulator = (dtype_of(x.type) for x in (self.left, self.right, self.buffer))
        kinds = {tcgen05.OPERANDS.get(x.name, (None,))[0] for x in (left, right)}
        alike = len(kinds) == 1 and None not in kinds and (kinds != {"f16"} or left == right)
        require(alike, f"needs operands of one kind among {', '.join(tcgen05.OPERANDS)}")
        require(
            accumulator.is_float != (kinds == {"i8"}), "accumulates floats in f32, and integers in 32 bits"
        )
        require(accumulator.bytes == tcgen05.CELL_BYTES, "needs an accumulator of 32-bit elements")
        k = SharedType.of(self.right).shape[0]
        require(k * left.bytes % wgmma.K_BYTES == 0, f"needs a multiple of {wgmma.K_BYTES} bytes of K")
        require(kinds != {"tf32"} or not any(self.transposed), "needs tf32 operands in panels along K")

    def _verify_instruction_shape(self) -> None:
        m, n = TensorType.of(self.buffer).shape
        kind = tcgen05.OPERANDS[dtype_of(self.right.type).name][0]
        if self.pair:
            fits = m % tcgen05.LANES == n % tcgen05.PAIR_COLUMN_STEP == 0 and n == self.width
            require(
                fits,
                f"needs, for a pair, a multiple of {tcgen05.LANES} rows, "
                f"and a multiple of {tcgen05.PAIR_COLUMN_STEP} columns up to {wgmma.MAX_COLUMNS}",
            )
        if left_in_tensor_memory := isinstance(self.left.type, TensorType):
            alloc_of(self.left)
            require(
                kind == "f16" and m % tcgen05.LANES == 0 and not self.pair,
                f"takes from tensor memory only 16-bit tiles with a multiple of {tcgen05.LANES} rows, "
                "and not in a pair",
            )
        strict = left_in_tensor_memory or kind == "i8" or (kind == "f8f6f4" and self.transposed[1])
        step = tcgen05.COLUMN_STEP if strict else wgmma.COLUMN_STEP
        require(self.width and self.width % step == 0, f"needs a multiple of {step} columns here")

    @property
    def transposed(self) -> tuple[bool, bool]:
        """For each operand, whether it is MN-major."""
        left = self.left.type
        return isinstance(left, SharedType) and left.minor == 0, SharedType.of(self.right).minor == 1


@define
class SignalOp(BarrierOp):
    """One thread arrives at the barrier once all the MMAs that it has started complete (`tcgen05.commit`).

    With `everywhere`, it arrives at the barrier of each block of the cluster, and with `both` at that of each
    block of this pair. `pair` must match the MMAs.

        mma.signal %done[%slot]
    """

    name = "mma.signal"
    slot = operand_def(i32)
    everywhere = opt_prop_def(UnitAttr)
    both = opt_prop_def(UnitAttr)
    pair = opt_prop_def(UnitAttr)
    assembly_format = "$barriers `[` $slot `]` (`everywhere` $everywhere^)? (`both` $both^)? (`pair` $pair^)?"

    def __init__(
        self,
        barriers: SSAValue,
        slot: SSAValue,
        everywhere: bool = False,
        pair: bool = False,
        both: bool = False,
    ) -> None:
        properties = {"everywhere": flag(everywhere), "both": flag(both), "pair": flag(pair)}
        super().__init__(operands=[barriers, slot], properties=properties)

    def verify_(self) -> None:
        super().verify_()
        require_pair(self, self.pair)
        require(
            not self.both or (self.pair and not self.everywhere),
            "takes `both` only with `pair`, and without `everywhere`",
        )


@define
class OrderOp(TensorMemoryOp):
    """Order this thread's accesses to tensor memory `before` its next barrier, or `after` its last one.

    mma.order after
    """

    name = "mma.order"
    side = prop_def(Word)
    assembly_format = "$side"

    def __init__(self, side: str) -> None:
        super().__init__(properties={"side": Word(side)})

    def verify_(self) -> None:
        super().verify_()
        require_choice(self.side, ("before", "after"))


@define
class LoadOp(TransferOp):
    """Start reading a slot of 32-bit elements into registers.

    The result can be used at once, but the slot is in use until `mma.complete loads`.

    %loaded = mma.load %sums[%slot] : !tile.reg<64x64xf32>
    """

    name = "mma.load"
    result = result_def(RegType)
    traits = traits_def(MemoryReadEffect())
    assembly_format = "$buffer `[` $slot `]` `:` type($result)"

    def __init__(self, buffer: SSAValue, slot: SSAValue, type: RegType) -> None:
        super().__init__(operands=[buffer, slot], result_types=[type])

    @property
    def held(self) -> SSAValue:
        return self.result

    def verify_(self) -> None:
        super().verify_()
        require(dtype_of(self.result.type).bytes == tcgen05.CELL_BYTES, "reads only 32-bit elements")


@define
class CompleteOp(TensorMemoryOp):
    """Each warp waits for all its `loads` from tensor memory, or all its `stores`.

    mma.complete loads
    """

    name = "mma.complete"
    kind = prop_def(Word)
    assembly_format = "$kind"

    def __init__(self, kind: str) -> None:
        super().__init__(properties={"kind": Word(kind)})

    def verify_(self) -> None:
        super().verify_()
        require_choice(self.kind, ("loads", "stores"))


@define
class FreeOp(ReservationOp):
    """The role's first warp deallocates tensor memory. A block must do so after its last access, before exit.

    With `pair`, both blocks of the pair do it, after a cluster barrier.

        mma.free %base columns 128
    """

    name = "mma.free"
    base = operand_def(i32)
    assembly_format = "$base `columns` $columns (`pair` $pair^)?"

    def __init__(self, base: SSAValue, columns: int, pair: bool = False) -> None:
        super().__init__(operands=[base], properties={"columns": Number(columns), "pair": flag(pair)})


OPS = [ReserveOp, BaseOp, AllocOp, StoreOp, CopyOp, Tcgen05Op, SignalOp, OrderOp, LoadOp, CompleteOp, FreeOp]
