"""The `mma` dialect: the matrix multiply-accumulate (MMA) instructions of the tensor cores.

With `mma.sync`, a warp multiplies operands in its own registers and has the result at once. The other MMAs
are asynchronous, so issuing one and waiting for it are separate ops. Hopper's `mma.wgmma` accumulates in
registers. Blackwell's `mma.tcgen05` accumulates in tensor memory. Every access to tensor memory is
asynchronous, and passing it between threads needs an `mma.order` on each side of the barrier.

The ops belong in a `host.launch`. The examples assume 4 warps and use these values:

    %shared: !tile.shared<64x64xbf16, panels 128 along 1>, %sum: !tile.reg<64x64xf32>,
    %fragments: !tile.reg<64x64xbf16>,
    %mailbox: !tile.shared<1xi32>, %done: !mbarrier.row, %slot: i32, %true: i1,
    %atoms: !tile.shared<32x16xui8, panels 16 along 1>, %scales: !mma.tensor<128x8xi32>
"""

from xdsl.dialects.builtin import UnitAttr, f32, i32
from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import operand_def, opt_operand_def, opt_prop_def, prop_def, result_def, traits_def
from xdsl.traits import MemoryWriteEffect, Pure

from ..hardware import mma_sync, wgmma
from ..hardware.architectures import WARPGROUP
from ..hardware.layout import Layout
from ..hardware.mma_dtypes import MMA_DTYPES, is_transposable
from . import tensor_memory
from .definition import Number, Op, define, flag, require
from .tile import DecompressOp, RegType, SharedType, dtype_of, shape_of
from .tile.compute import verify_int4, verify_matmul
from .tile.types import Shaped, define_shaped
from .warp import OrderingOp, RoleOp, launch_of, role_of


@define_shaped
class DescriptorType(Shaped[int, None]):
    """A matrix descriptor, through which the tensor cores address a shared tile.

    !mma.descriptor<128x64xbf16>
    """

    name = "mma.descriptor"

    def verify(self) -> None:
        self.verify_tile()


@define
class DescriptorOp(Op):
    """Create the matrix descriptor of a swizzled shared tile. Either axis may be the contiguous one.

    %operand = mma.descriptor %shared : !mma.descriptor<64x64xbf16>
    """

    name = "mma.descriptor"
    shared = operand_def(SharedType)
    result = result_def(DescriptorType)
    traits = traits_def(Pure())
    assembly_format = "$shared `:` type($result)"

    def __init__(self, shared: SSAValue) -> None:
        tile = SharedType.of(shared)
        super().__init__(operands=[shared], result_types=[DescriptorType(tile.shape, tile.element)])

    def verify_(self) -> None:
        tile = SharedType.of(self.shared)
        require(tile.swizzle_atom, "needs a shared tile in panels, such as `panels 128 along 1`")
        require(
            self.result.type == DescriptorType(tile.shape, tile.element), "keeps the tile's shape and dtype"
        )


@define
class FenceOp(OrderingOp):
    """Order earlier register accesses before the `mma.wgmma` ops that follow. The first one needs it too.

    mma.fence
    """

    name = "mma.fence"


def _stored(operand: SSAValue) -> Attribute:
    return operand.owner.shared.type if isinstance(operand.owner, DescriptorOp) else operand.type


def accumulator_element(operand: Attribute) -> Attribute:
    """The dtype in which the tensor cores accumulate for such an operand."""
    return f32 if dtype_of(operand).is_float else i32


def _verify_mma_operand(left: Attribute, result: Attribute) -> None:
    dtype, k_size = dtype_of(left), shape_of(left)[1]
    require(dtype.name in MMA_DTYPES, f"multiplies {', '.join(MMA_DTYPES)}, not {dtype.name}")
    accumulators = MMA_DTYPES[dtype.name].accumulators
    require(dtype_of(result).name in accumulators, f"multiplies {dtype.name} into {accumulators[0]}")
    require(k_size * dtype.bytes % wgmma.K_BYTES == 0, f"needs a multiple of {wgmma.K_BYTES} bytes of K")


def _verify_sparse(sparse: DecompressOp | None, split: wgmma.WgmmaSplit | mma_sync.MmaSyncSplit) -> None:
    if sparse:
        k_size, size = shape_of(sparse.result.type)[1], dtype_of(sparse.result.type).bytes
        require(
            wgmma.is_sparse_k(k_size, size),
            f"needs 8 or 16 bits and a multiple of {2 * wgmma.K_BYTES} bytes of K to be sparse",
        )
        for part, layout in zip(sparse.operands, split.sparse_parts(k_size, size)):
            require(
                RegType.of(part).layout in (None, layout), f"needs a sparse part in the layout <{layout}>"
            )


@define
class WgmmaOp(Op):
    """Start `left @ right`, plus the accumulator if there is one. The role's warpgroups share the work.

    The result, the accumulator and the operands are in flight until an `mma.wait` covers this op's group.
    Until then the result may only be carried through control flow, or be the accumulator of another MMA,
    which updates it in place. The left operand may be in registers. Operands of f32 are read as tf32. They
    and 8-bit operands must be K-major. If `tile.decompress` defines the left operand, the MMA is sparse.

        %issued = mma.wgmma %operand, %operand plus %sum : !tile.reg<64x64xf32>
    """

    name = "mma.wgmma"
    left = operand_def(DescriptorType | RegType)
    right = operand_def(DescriptorType)
    accumulator = opt_operand_def(RegType)
    result = result_def(RegType)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "$left `,` $right (`plus` $accumulator^)? `:` type($result)"

    def __init__(self, left: SSAValue, right: SSAValue, accumulator: SSAValue | None = None) -> None:
        shape = (shape_of(_stored(left))[0], shape_of(_stored(right))[1])
        type = accumulator.type if accumulator else RegType(shape, accumulator_element(_stored(left)))
        super().__init__(operands=[left, right, accumulator], result_types=[type])

    @property
    def sparse(self) -> DecompressOp | None:
        return self.left.owner if isinstance(self.left.owner, DecompressOp) else None

    @property
    def split(self) -> wgmma.WgmmaSplit:
        m, n = RegType.of(self.result).shape
        warps = role_of(self).warps.data
        split = wgmma.split(m, n, warps)
        require(
            split,
            f"cannot share {m}x{n} among {warps} warps: "
            f"each {WARPGROUP} take a multiple of {wgmma.ROWS} rows, "
            f"and a multiple of {wgmma.COLUMN_STEP} columns up to {wgmma.MAX_COLUMNS}",
        )
        assert split is not None
        return split

    def verify_(self) -> None:
        for operand in (self.left, self.right):
            direct = isinstance(operand.type, RegType) or isinstance(operand.owner, DescriptorOp)
            require(
                direct, "needs its descriptors straight from mma.descriptor; carry the slot number instead"
            )
        left = _stored(self.left)
        verify_matmul(left, _stored(self.right), self.accumulator, self.result.type)
        dtype, k_size, result = dtype_of(left), shape_of(left)[1], RegType.of(self.result)
        _verify_mma_operand(left, result)
        for type, axis in ((left, 1), (_stored(self.right), 0)):
            require(
                is_transposable(dtype) or not isinstance(type, SharedType) or type.minor == axis,
                f"reads {dtype.name} only along K; put that operand in panels along {axis}",
            )
        role, split = role_of(self), self.split
        whole = not isinstance(role, RoleOp) or (role.first_warp % WARPGROUP == 0 and not role.single)
        require(whole, f"needs a role that starts at a multiple of {WARPGROUP} warps and is not `single`")
        require(result.layout in (None, split.layout), f"gives the layout <{split.layout}>")
        if isinstance(left, RegType):
            layout = split.left_operand(k_size, dtype.bytes)
            require(left.layout in (None, layout), f"needs its left operand in the layout <{layout}>")
        _verify_sparse(self.sparse, split)
        right = _stored(self.right)
        assert isinstance(right, SharedType) and right.swizzle_atom
        if split.column_groups > 1 and right.minor == 1:
            whole_atoms = split.columns * dtype.bytes % right.swizzle_atom.width == 0
            require(whole_atoms, "needs each warpgroup's columns to be whole panels; use narrower panels")


@define
class SyncOp(Op):
    """Compute `left @ right`, plus the accumulator if there is one, from fragments in each warp's registers.

    The result's layout says how the warps share the work, and so determines the operands' layouts. A
    `tile.read` into those layouts becomes `ldmatrix`. Operands of f32 are read as tf32. If `tile.decompress`
    defines the left operand, the MMA is sparse. `int4` means the same as on `tile.matmul`.

        %summed = mma.sync %fragments, %fragments plus %sum : !tile.reg<64x64xf32>
    """

    name = "mma.sync"
    left = operand_def(RegType)
    right = operand_def(RegType)
    accumulator = opt_operand_def(RegType)
    int4 = opt_prop_def(UnitAttr)
    result = result_def(RegType)
    traits = traits_def(Pure())
    assembly_format = "$left `,` $right (`plus` $accumulator^)? (`int4` $int4^)? `:` type($result)"

    def __init__(
        self,
        left: SSAValue,
        right: SSAValue,
        accumulator: SSAValue | None,
        type: Attribute,
        int4: bool = False,
    ) -> None:
        super().__init__(
            operands=[left, right, accumulator], result_types=[type], properties={"int4": flag(int4)}
        )

    sparse = WgmmaOp.sparse

    @property
    def split(self) -> mma_sync.MmaSyncSplit:
        result, warps = RegType.of(self.result), role_of(self).warps.data
        m, n = result.shape
        usual = mma_sync.split(m, n, warps)
        require(
            usual,
            f"cannot share {m}x{n} among {warps} warps: each takes a multiple of {mma_sync.ROWS} rows "
            f"and of {mma_sync.COLUMNS} columns",
        )
        assert usual is not None
        split = mma_sync.split_with(result.layout, m, n) if result.layout else usual
        require(split, f"gives the layout of an accumulator, such as <{usual.layout}>")
        assert split is not None
        return split

    @property
    def operand_layouts(self) -> tuple[Layout, Layout]:
        split, k_size, size = self.split, shape_of(self.left.type)[1], dtype_of(self.left.type).bytes
        return split.left_operand(k_size, size), split.right_operand(k_size, size)

    def verify_(self) -> None:
        verify_matmul(self.left.type, self.right.type, self.accumulator, self.result.type)
        _verify_mma_operand(self.left.type, self.result.type)
        _verify_sparse(self.sparse, self.split)
        if self.int4:
            verify_int4(self.left.type, self.result.type)
            require(not self.sparse, "cannot be both sparse and `int4`")
        for side, operand, layout in zip(("left", "right"), self.operands, self.operand_layouts):
            require(
                RegType.of(operand).layout in (None, layout),
                f"needs its {side} operand in the layout <{layout}>",
            )


@define
class CommitOp(OrderingOp):
    """Commit the `mma.wgmma` ops that were started since the last commit, as one group.

    mma.commit
    """

    name = "mma.commit"


@define
class WaitOp(Op):
    """Each warp waits until at most `pending` of its latest groups of MMAs are still in flight.

    mma.wait pending 1
    """

    name = "mma.wait"
    pending = prop_def(Number)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "`pending` $pending"

    def __init__(self, pending: int) -> None:
        super().__init__(properties={"pending": Number(pending)})

    def verify_(self) -> None:
        launch_of(self)


MMA = Dialect(
    "mma",
    [DescriptorOp, FenceOp, WgmmaOp, SyncOp, CommitOp, WaitOp, *tensor_memory.OPS],
    [DescriptorType, tensor_memory.TensorType],
)
