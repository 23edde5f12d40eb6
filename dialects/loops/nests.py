"""The ops that hold formulas, and those that say where their values go and how they are scheduled."""

from xdsl.dialects.builtin import ArrayAttr, IndexType, IntegerAttr, StringAttr, UnitAttr, i1
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import (
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_region_def,
)
from xdsl.traits import NoTerminator

from .. import tile
from ..builder import integer_of
from ..definition import Number, Numbers, Op, Word, define, require, require_choice
from ..tile import ViewType
from ..tile.memory import COMBINERS as STORE_COMBINERS
from ..tile.memory import require_atomic
from .formulas import (
    SEGMENTS,
    DirectiveOp,
    FoldOp,
    FormulaOp,
    FreeVariables,
    LoadOp,
    MultiplyOp,
    NestOp,
    ReduceOp,
    ScanOp,
    YieldOp,
    axis_of,
    is_arithmetic,
    name_of,
    names_of,
    spelled,
    verify_access,
    verify_states,
)


def _verify_formula(nest: NestOp, allowed: type[Op] | tuple[type[Op], ...]) -> None:
    names, free = names_of(nest.axes), FreeVariables(nest.body.block)
    for op in nest.body.ops:
        scalars = all(map(tile.is_scalar, op.result_types))
        require(is_arithmetic(op) or (isinstance(op, allowed) and scalars), f"cannot hold {op.name} here")
        if isinstance(op, ScheduleOp):
            continue
        used = free.of(op)
        if isinstance(op, FoldOp):
            verify_states(op, free)
        if len(set(map(name_of, used))) < len(used):
            require(False, f"has a {op.name} that depends on two axes of one name; rename one of them")
        for variable in sorted(used, key=name_of) if isinstance(op, StoreOp | YieldOp) else ():
            ranges = variable in nest.axes or (isinstance(op, StoreOp) and name_of(variable) in names)
            require(
                ranges,
                f"has a {op.name} that depends on {spelled(variable)}, which nothing runs over; "
                "add it to the axes, or reduce or fold over it",
            )


@define
class TensorOp(NestOp):
    """A new array, whose element at each point of the axes is what the body yields.

    It holds what the formula gives where the op stands, even if fusion never stores it.

        %sums = loops.tensor "linalg.reduce" (%p0) : !tile.view<?xf32> {
          %term = loops.load %x[%p0, %r0] : f32
          %total = loops.reduce add %term over (%r0) : f32
          loops.yield %total
        }
    """

    name = "loops.tensor"
    result = result_def(ViewType)
    assembly_format = "$source ` ` `(` $axes `)` `:` type($result) attr-dict-with-keyword custom<Body>($body)"

    @property
    def element(self) -> SSAValue:
        end = self.body.block.last_op
        require(isinstance(end, YieldOp), "must end in loops.yield")
        return end.value  # pyright: ignore

    def verify_(self) -> None:
        type = ViewType([integer_of(axis_of(axis).extent) for axis in self.axes], self.element.type)
        require(self.result.type == type, f"gives {type}")
        _verify_formula(self, FormulaOp)


@define
class BufferOp(Op):
    """A dense array of junk, which is allocated when a kernel first writes it. Each `?` has an operand.

    A `mutable` one may be updated in place; into any other, kernels only store each element's one value. The
    rows of a `padded` one are longer than the axis that they are read along, and hold zeros past its end.

        %out = loops.buffer mutable (%rows) : !tile.view<?xf32>
    """

    name = "loops.buffer"
    sizes = var_operand_def(IndexType)
    mutable = opt_prop_def(UnitAttr)
    padded = opt_prop_def(UnitAttr)
    result = result_def(ViewType)
    assembly_format = "(`mutable` $mutable^)? (`padded` $padded^)? ` ` `(` $sizes `)` `:` type($result)"

    def verify_(self) -> None:
        unknown = ViewType.of(self.result).shape.count(None)
        require(len(self.sizes) == unknown, f"needs {unknown} sizes, one for each `?`")


@define
class StoreOp(DirectiveOp):
    """Write one element where the guard holds. With a combiner, merge it atomically with what is there.

    loops.store %sum, %out[%p0] with add if %ok
    """

    name = "loops.store"
    value = operand_def()
    view = operand_def(ViewType)
    indices = var_operand_def(IndexType)
    guard = opt_operand_def(i1)
    combiner = opt_prop_def(Word)
    irdl_options = SEGMENTS
    assembly_format = "$value `,` $view `[` $indices `]` (`with` $combiner^)? (`if` $guard^)?"

    def verify_(self) -> None:
        verify_access(self.view, self.indices, self.value.type)
        if self.combiner:
            require_choice(self.combiner, STORE_COMBINERS)
            require_atomic(self.combiner.data, self.view.type)
        owner, view = self.view.owner, spelled(self.view)
        read_only = isinstance(owner, Operation) and owner.name in ("loops.tensor", "host.constant")
        require(not read_only, f"writes {view}, which is read-only; store into a loops.buffer")
        if isinstance(owner, BufferOp) and not owner.mutable:
            loads = (use.operation for use in self.view.uses if isinstance(use.operation, LoadOp))
            updates = self.combiner or any(load.parent is self.parent for load in loads)
            require(not updates, f"updates {view} in place; mark that buffer `mutable`")


@define
class FusedOp(DirectiveOp):
    """Records an op of the graph that the kernel has taken in, for names, messages and reports.

    Numbers follow the order of the graph. The weight is 2 for an op with a loop, 1 for other arithmetic and 0
    for one that only moves or converts; a kernel is named after its heaviest ops.

        loops.fused 7 "layers.3.mlp.silu" weight 1 into %out reads (%x) applies ["exp"]
    """

    name = "loops.fused"
    number = prop_def(Number)
    source = prop_def(StringAttr)
    weight = prop_def(Number)
    output = opt_operand_def(ViewType)
    inputs = var_operand_def(ViewType)
    functions = opt_prop_def(ArrayAttr[StringAttr])
    irdl_options = SEGMENTS
    assembly_format = (
        "$number $source `weight` $weight (`into` $output^)? (`reads` ` ` `(` $inputs^ `)`)? "
        "(`applies` $functions^)?"
    )


@define
class SplitOp(DirectiveOp):
    """Cut an axis into pieces of some length, which a parallel axis counts. The last may be shorter.

    A reduction over the axis then covers only one piece, and a scan along it starts afresh in each.

        loops.split %r0 by 1024 into %p0
    """

    name = "loops.split"
    axis = operand_def(IndexType)
    length = prop_def(Number)
    piece = operand_def(IndexType)
    assembly_format = "$axis `by` $length `into` $piece"

    def verify_(self) -> None:
        names_of(self.operands)
        require(self.length.data.bit_count() == 1, f"has pieces of {self.length.data}; use a power of two")


@define
class ScheduleOp(DirectiveOp):
    """How blocks share a kernel's work. It changes no result, but for the order in which sums are taken.

    Blocks divide the `grid` axes among them, and each loops over the `serial` ones. They take the `tile`
    axes so many indices at a time, and the others one by one. `layout` lists the dimensions of a register
    tile. One tile must cover each `whole` axis, or each piece of it. With `matmuls`, sums of `loops.multiply`
    run as `tile.matmul`, and `layout` has their rows and then their columns. The rows may be several axes,
    such as a convolution's pixels, and so may K. A scan's axis is `serial`, or `whole` if a reduction binds
    it; or with `look_back` it is the grid's last, and blocks pass their totals along it. Attributes go to
    `tile.grid`.

        loops.schedule grid (%p0) tile (%p0, %r0) by [4, 256] layout (%p0, %r0) whole (%r0)
    """

    name = "loops.schedule"
    grid = var_operand_def(IndexType)
    serial = var_operand_def(IndexType)
    tiled = var_operand_def(IndexType)
    sizes = prop_def(Numbers)
    layout = var_operand_def(IndexType)
    whole = var_operand_def(IndexType)
    matmuls = opt_prop_def(UnitAttr)
    look_back = opt_prop_def(UnitAttr)
    irdl_options = SEGMENTS
    assembly_format = (
        "`grid` ` ` `(` $grid `)` (`serial` ` ` `(` $serial^ `)`)? `tile` ` ` `(` $tiled `)` `by` $sizes "
        "`layout` ` ` `(` $layout `)` (`whole` ` ` `(` $whole^ `)`)? (`matmuls` $matmuls^)? "
        "(`look_back` $look_back^)?"
    )

    def size(self, axis: SSAValue) -> int:
        return dict(zip(self.tiled, self.sizes.data)).get(axis, 1)

    def verify_(self) -> None:
        sizes, placed = self.sizes.data, names_of(self.layout)
        require(len(sizes) == len(self.tiled) and all(sizes), "needs a positive size for each `tile` axis")
        require(placed <= set(map(name_of, self.tiled)), "has an axis in `layout` that is not in `tile`")
        for axis in () if self.matmuls else self.tiled:
            require(name_of(axis) in placed, f"tiles {spelled(axis)}; add it to `layout`")
        require(not self.matmuls or len(placed) >= 2, "with `matmuls` needs a `layout` of rows and columns")
        for key, value in self.attributes.items():
            known = key in tile.kernel.OVERRIDES and isinstance(value, IntegerAttr)
            require(
                known, f"has the attribute {key}; it takes the integers {', '.join(tile.kernel.OVERRIDES)}"
            )


@define
class KernelOp(NestOp):
    """Make the body's stores at every point of some axes, outermost first, in any order or at once.

    A point loads before it stores, and must not load what another stores.

        loops.kernel "linalg.fill" (%p0) {
          loops.store %zero, %out[%p0]
        }
    """

    name = "loops.kernel"
    traits = traits_def(NoTerminator())
    assembly_format = "$source ` ` `(` $axes `)` attr-dict-with-keyword custom<Body>($body)"

    @property
    def stores(self) -> list[StoreOp]:
        return [op for op in self.body.ops if isinstance(op, StoreOp)]

    @property
    def splits(self) -> list[SplitOp]:
        return [op for op in self.body.ops if isinstance(op, SplitOp)]

    @property
    def schedule(self) -> ScheduleOp | None:
        return next((op for op in self.body.ops if isinstance(op, ScheduleOp)), None)

    def verify_(self) -> None:
        require(self.stores, "stores nothing; add a loops.store, or remove it")
        _verify_formula(self, (FormulaOp, DirectiveOp))
        for split in self.splits:
            require(split.piece in self.axes, f"has no axis {spelled(split.piece)} to count pieces; add it")
        if schedule := self.schedule:
            self._verify_schedule(schedule)
        if schedule and schedule.matmuls:
            self._verify_matmuls(schedule)

    def _verify_matmuls(self, schedule: ScheduleOp) -> None:
        free, tiled = FreeVariables(self.body.block), set(map(name_of, schedule.tiled))
        for op in self.body.ops:
            if isinstance(op, ReduceOp) and isinstance(op.value.owner, MultiplyOp):
                sides = tiled.intersection(map(name_of, free[op.result]))
                require(
                    len(sides) == len(schedule.layout)
                    and names_of(schedule.layout[:-1]) <= sides
                    and not {*op.axes}.isdisjoint(schedule.tiled),
                    "has a matmul without tiled axes for each of M, N and K; "
                    "tile those, with M first in `layout`",
                )

    def _verify_schedule(self, schedule: ScheduleOp) -> None:
        require(
            sum(isinstance(op, ScheduleOp) for op in self.body.ops) == 1, "has several schedules; keep one"
        )
        shared = names_of([*schedule.grid, *schedule.serial])
        for axis in self.axes:
            require(
                name_of(axis) in shared, f"has {spelled(axis)} in neither `grid` nor `serial`; add it to one"
            )
        require(len(shared) == len(self.axes), "has a `grid` or `serial` axis that is not its own; remove it")
        scanned = [op.axis for op in self.body.ops if isinstance(op, ScanOp)]
        if schedule.look_back:
            alone = scanned == list(schedule.grid[-1:]) == list(schedule.tiled)
            require(
                alone, "with `look_back` needs one scan, along the last `grid` axis and the only `tile` one"
            )
        for axis in () if schedule.look_back else scanned:
            kind, listed = ("serial", schedule.serial) if axis in self.axes else ("whole", schedule.whole)
            require(axis in listed, f"scans along {spelled(axis)}; make that axis `{kind}`")
        for split in self.splits:
            require(
                split.piece in schedule.grid, f"counts pieces with {spelled(split.piece)}; put it in `grid`"
            )
            fits = split.length.data % schedule.size(split.axis) == 0
            require(
                fits,
                f"has tiles that cross the pieces of {spelled(split.axis)}; use a size that divides them",
            )


@define
class LaunchOp(Op):
    """Independent kernels, each with a schedule, that run as one grid.

    loops.launch {
    }
    """

    name = "loops.launch"
    body = region_def("single_block")
    traits = traits_def(NoTerminator())
    assembly_format = "attr-dict-with-keyword custom<Body>($body)"

    def verify_(self) -> None:
        kernels = [op for op in self.body.ops if isinstance(op, KernelOp) and op.schedule]
        require(0 < len(kernels) == len(self.body.ops), "must hold kernels with schedules, and nothing else")
        writers = {store.view: kernel for kernel in kernels for store in kernel.stores}
        for op in (op for op in self.body.walk() if isinstance(op, LoadOp | StoreOp)):
            require(
                writers.get(op.view) in (None, op.parent_op()),
                f"has a kernel that writes {spelled(op.view)} while another uses it; launch them in turn",
            )


@define
class VariantsOp(Op):
    """Several schedules of the same work. The first whose condition holds runs, or else the last.

    loops.variants (%ok) {
    }, {
    }
    """

    name = "loops.variants"
    conditions = var_operand_def(i1)
    cases = var_region_def()
    traits = traits_def(NoTerminator())
    assembly_format = "` ` `(` $conditions `)` attr-dict-with-keyword $cases"

    def verify_(self) -> None:
        require(
            len(self.cases) == len(self.conditions) + 1, "needs a region for each condition, and one more"
        )
        for ops in (list(case.ops) if case.blocks else [] for case in self.cases):
            kernels = ops and all(isinstance(op, KernelOp | LaunchOp | VariantsOp) for op in ops)
            require(kernels, "must hold kernels in each region, and nothing else")
