"""The `host` dialect: the ops of the host plan, other than arithmetic on scalars and views.

The host plan is the function that runs on the CPU, allocates buffers and launches kernels.

The examples use these values:

    %view: !tile.view<?x?xbf16>, %flat: !tile.view<?xf32>, %flag: !tile.view<i1>, %rows: index
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    IndexType,
    StringAttr,
    UnitAttr,
    i1,
)
from xdsl.ir import Attribute, Block, Dialect, Region, SSAValue
from xdsl.irdl import operand_def, opt_prop_def, prop_def, region_def, result_def, traits_def, var_operand_def
from xdsl.traits import MemoryAllocEffect, MemoryWriteEffect, NoTerminator, Pure

from ..hardware.architectures import MAX_WARPS, is_fallback
from .definition import Number, Op, define, flag, number, number_or, require
from .tile import GridOp, ViewType
from .tile.views import ViewAssertion


@define
class AllocOp(Op):
    """Allocate a dense, row-major array, aligned to 256 bytes. It is uninitialised unless `zeroed`.

    There is one operand for each `?` extent.

    %out = host.alloc (%rows) : !tile.view<?x128xf32>
    """

    name = "host.alloc"
    sizes = var_operand_def(IndexType)
    zeroed = opt_prop_def(UnitAttr)
    result = result_def(ViewType)
    traits = traits_def(MemoryAllocEffect())
    assembly_format = "` ` `(` $sizes `)` (`zeroed` $zeroed^)? `:` type($result)"

    def __init__(self, type: ViewType, sizes: Sequence[SSAValue] = (), zeroed: bool = False) -> None:
        super().__init__(operands=[sizes], result_types=[type], properties={"zeroed": flag(zeroed)})

    def size_along(self, axis: int) -> SSAValue:
        """The operand that gives the extent of a `?` axis."""
        return self.sizes[ViewType.of(self.result).shape[:axis].count(None)]

    def verify_(self) -> None:
        unknown = ViewType.of(self.result).shape.count(None)
        require(len(self.sizes) == unknown, f"needs {unknown} sizes, one for each `?`")


@define
class ConstantOp(Op):
    """A read-only array with the layout of `host.alloc`. It is copied to the device once.

    %weights = host.constant dense<[1.0, 2.0]> : tensor<2xf32> -> !tile.view<2xf32>
    """

    name = "host.constant"
    value = prop_def(DenseIntOrFPElementsAttr)
    result = result_def(ViewType)
    traits = traits_def(Pure())
    assembly_format = "$value `->` type($result)"

    def __init__(self, value: DenseIntOrFPElementsAttr) -> None:
        type = ViewType(value.get_shape(), value.get_element_type())
        super().__init__(result_types=[type], properties={"value": value})

    def verify_(self) -> None:
        type = ViewType(self.value.get_shape(), self.value.get_element_type())
        require(self.result.type == type, f"gives {type}")


@define
class ReinterpretOp(Op):
    """The bytes of an argument as elements of another dtype. The argument must be dense, with one axis.

    Any bytes after the last whole element are left out.

        %bits = host.reinterpret %flat : !tile.view<?xi32>
    """

    name = "host.reinterpret"
    view = operand_def(ViewType)
    result = result_def(ViewType)
    traits = traits_def(Pure())
    assembly_format = "$view `:` type($result)"

    def __init__(self, view: SSAValue, element: Attribute) -> None:
        super().__init__(operands=[view], result_types=[ViewType([None], element)])

    def verify_(self) -> None:
        require(ViewType.of(self.view).rank == 1, "needs a view with one axis")
        require(ViewType.of(self.result).shape == (None,), "gives a view with one `?` axis")


@define
class FitsOp(ViewAssertion):
    """Test whether a `tile.assume` with the same `unit` and `align` would hold.

    %aligned = host.fits %view unit 1 align 16
    """

    name = "host.fits"
    result = result_def(i1)
    traits = traits_def(Pure())
    assembly_format = "$view (`unit` $unit^)? `align` $align"

    def __init__(self, view: SSAValue, unit: int | None, align: int) -> None:
        properties = {"unit": number(unit), "align": Number(align)}
        super().__init__(operands=[view], result_types=[i1], properties=properties)


@define
class AssertOp(Op):
    """Refuse the call's arguments unless the condition holds.

    host.assert %aligned, "the rows must start at multiples of 16 bytes"
    """

    name = "host.assert"
    condition = operand_def(i1)
    message = prop_def(StringAttr)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "$condition `,` $message"

    def __init__(self, condition: SSAValue, message: str) -> None:
        super().__init__(operands=[condition], properties={"message": StringAttr(message)})


@define
class ReadOp(Op):
    """Wait for the kernels so far, and give a flag that they wrote. It decides whether a loop goes on.

    `assumed` is the answer wherever the plan is followed without running kernels, as in a report.

        %more = host.read %flag assumed
    """

    name = "host.read"
    view = operand_def(ViewType)
    assumed = opt_prop_def(UnitAttr)
    result = result_def(i1)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "$view (`assumed` $assumed^)?"

    def __init__(self, view: SSAValue, assumed: bool) -> None:
        super().__init__(operands=[view], result_types=[i1], properties={"assumed": flag(assumed)})

    def verify_(self) -> None:
        require(self.view.type == ViewType((), i1), "needs a view of one i1, with no axes")


@define
class ProcessorsOp(Op):
    """The number of multiprocessors (SMs) on the device.

    %processors = host.processors
    """

    name = "host.processors"
    result = result_def(IndexType)
    traits = traits_def(Pure())
    assembly_format = ""

    def __init__(self) -> None:
        super().__init__(result_types=[IndexType()])


@define
class LaunchOp(Op):
    """Launch a kernel at the `async` level. Every warp of every block runs the body.

    The body uses the host plan's scalars, views and tensor maps directly. With zero blocks, nothing is
    launched. `cluster` must divide the number of blocks. `stages` is the number of pipeline stages requested
    of the passes that create channels. `shared` is the size of shared memory in bytes, once it is allocated.
    With `fallback`, `cluster` is only a preference: the GPU may run any cluster as several of the fallback
    size. `resident` blocks share a multiprocessor's registers and shared memory.

        host.launch "copy" blocks %processors warps 4 cluster 2 {
        }
    """

    name = "host.launch"
    label = prop_def(StringAttr)
    blocks = operand_def(IndexType)
    warps = prop_def(Number)
    cluster = opt_prop_def(Number)
    fallback = opt_prop_def(Number)
    resident = opt_prop_def(Number)
    stages = opt_prop_def(Number)
    shared = opt_prop_def(Number)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())
    assembly_format = (
        "$label `blocks` $blocks `warps` $warps (`cluster` $cluster^)? (`fallback` $fallback^)? "
        "(`resident` $resident^)? (`stages` $stages^)? (`shared` $shared^)? "
        "attr-dict-with-keyword custom<Body>($body)"
    )

    def __init__(
        self, label: str, blocks: SSAValue, warps: int, cluster: int = 1, stages: int | None = None
    ) -> None:
        properties = {
            "label": StringAttr(label),
            "warps": Number(warps),
            "cluster": Number(cluster) if cluster != 1 else None,
            "stages": number(stages),
        }
        super().__init__(operands=[blocks], regions=[Region(Block())], properties=properties)

    @property
    def cluster_size(self) -> int:
        return number_or(self.cluster, 1)

    @property
    def resident_blocks(self) -> int:
        return number_or(self.resident, 1)

    @property
    def least_cluster_size(self) -> int:
        return number_or(self.fallback, self.cluster_size)

    def verify_(self) -> None:
        require(
            0 < self.warps.data <= MAX_WARPS, f"has {self.warps.data} warps; a block has 1 to {MAX_WARPS}"
        )
        require(
            self.cluster_size > 0 and number_or(self.stages, 1) > 0, "needs a positive cluster and stages"
        )
        require(
            0 < self.warps.data * self.resident_blocks <= MAX_WARPS,
            f"needs a positive number of resident blocks, with at most {MAX_WARPS} warps in all",
        )
        require(
            not self.fallback or is_fallback(self.fallback.data, self.cluster_size),
            "needs a fallback that is smaller than its cluster, and divides it",
        )
        require(not self.body.block.args, "takes no block arguments; use the plan's values directly")
        require(
            not any(isinstance(op, LaunchOp | GridOp) for op in self.body.walk()),
            "cannot hold another kernel",
        )


Host = Dialect("host", [AllocOp, ConstantOp, ReinterpretOp, FitsOp, AssertOp, ReadOp, ProcessorsOp, LaunchOp])
