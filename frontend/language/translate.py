"""From a Python function and a description of its arguments to a module of `tile` IR."""

from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.rewriter import InsertPoint

from ...dialects import tile
from ...dialects.builder import INDEX, Builder
from ...dialects.internals import clone
from ...dialects.verify import verify
from ...errors import CompileError
from ...passes.cse import cse
from ...passes.rewriting import remove_dead_code
from ...passes.tile.order_atomics import make_polling_atomic
from . import shapes
from .control import enclosed
from .dtypes import KernelDType, ValueKind
from .lists import ListArgument
from .narrowing import check_narrowed_scalars, drop_needless_exponent_checks
from .placement import place
from .source import PythonSource
from .statements import FunctionFrame
from .subscripts import drop_needless_wraps
from .tiles import Tile, cast
from .trace import GridAxis, LocatedRankError, TranslationState, UnlocatedError, builder, current, tracing
from .views import View
from .watch import Watch


class ArraySpec(NamedTuple):
    """What a kernel is specialised on in an array. `tile.assume` defines the last three fields."""

    dtype: KernelDType
    rank: int
    unit: int | None
    align: int
    likely: bool


class ConstantSpec(NamedTuple):
    value: Any


class ListSpec(NamedTuple):
    items: tuple["Spec", ...]


Spec = ArraySpec | ValueKind | ConstantSpec | ListSpec
Extents = Sequence[int | None]
"""The grid of `kernel[grid]`. An extent that is None is an argument, after the function's own."""


def translate(
    function: FunctionType, source: PythonSource, specs: dict[str, Spec], grid: Extents | None
) -> tuple[ModuleOp, Watch]:
    block, frame = Block(), FunctionFrame(function, source)
    name = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in function.__name__)
    trace = TranslationState(name, Builder(InsertPoint.at_end(block)), cast, frame.call)
    try:
        with tracing(trace), frame.at(source.definition):
            trace.watch.function(function)
            values = {name: _parameter(block, name, spec) for name, spec in specs.items()}
            run = partial(frame.run, source.definition, values)
            results = _results(run()) if grid is None else _launch(block, grid, run)
            location = builder().insert(ReturnOp(*results)).location
    except CompileError as error:  # The translator's own traceback would only bury the message.
        raise (LocatedRankError if isinstance(error, LocatedRankError) else CompileError)(
            str(error)
        ) from None
    trace.watch.close()

    entry = FuncOp(name, (block.arg_types, [result.type for result in results]), Region(block))
    entry.location = location
    entry = clone(entry)  # The original's values still have uses in discarded speculative translations.
    drop_needless_wraps(entry)
    make_polling_atomic(entry)
    check_narrowed_scalars(entry)
    drop_needless_exponent_checks(entry)
    remove_dead_code(entry)
    place(entry)
    cse(entry.body)  # Hoisting leaves duplicate views and tensor maps in the host plan.
    remove_dead_code(entry)
    module = ModuleOp([entry])
    module.location = location
    verify(module)
    return module, trace.watch


def _argument(block: Block, name: str, type: Any) -> SSAValue:
    argument = block.insert_arg(type, len(block.args))
    argument.name_hint = name if name.isascii() else None
    return argument


def _parameter(block: Block, name: str, spec: Spec) -> Any:
    if isinstance(spec, ConstantSpec):
        return current().watch.admit(spec.value)
    if isinstance(spec, ListSpec):
        return ListArgument(_parameter(block, name, item) for item in spec.items)
    if isinstance(spec, ValueKind):
        return Tile(_argument(block, name, spec.element), spec.weak)
    view = _argument(block, name, tile.ViewType([None] * spec.rank, spec.dtype.element))
    return View.of(builder().value(tile.AssumeOp(view, spec.unit, spec.align, spec.likely), view.name_hint))


def _results(returned: Any) -> list[SSAValue]:
    results = () if returned is None else shapes.as_tuple(returned)
    if not all(isinstance(result, View) for result in results):
        raise UnlocatedError(
            "a kernel returns only arrays; make one with wl.empty, and store the result in it"
        )
    return [result.as_value() for result in results]


def _launch(block: Block, grid: Extents, run: Any) -> list[SSAValue]:
    """Wrap the whole function in one grid. The axes are reversed, so that `program_id(0)` varies fastest."""
    extents = [_argument(block, "programs", INDEX) if x is None else builder().constant(x) for x in grid]
    steps = [builder().constant(1)] * len(grid)
    body = builder().insert(tile.GridOp(current().name, extents[::-1], steps)).body.block
    with enclosed(body, "grid", axes=list(map(GridAxis, body.args[::-1], extents, steps))):
        if run() is not None:
            raise UnlocatedError(
                "a kernel launched with [grid] returns nothing; store its result in an array"
            )
    return []
