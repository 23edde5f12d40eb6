"""Separate compilation: the host plan and each of its kernels are lowered apart.

A kernel is lowered in a module of its own, beside a copy of the host ops that it depends on. Its result can
therefore be cached, shared with its duplicates, made in another process, or put off until a call needs it.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp, StringAttr, i1
from xdsl.ir import SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, prop_def, var_operand_def
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ..dialects import host, tile
from ..dialects.builder import Builder
from ..dialects.definition import Number, number_or
from ..dialects.internals import clone
from ..dialects.levels import entry_of
from ..dialects.ptx import KernelOp
from ..dialects.registry import context
from ..dialects.verify import verify, verify_body
from ..passes.analysis.flow import ancestors, ops_of
from ..passes.analysis.k_loop import k_loop_of
from ..passes.analysis.structure import Digester, places_of
from ..passes.options import Options
from ..passes.rewriting import all_of, erase
from ..passes.tile.specialise import GENERAL, Specialise
from .deduplicate import KernelSlice, placeholders
from .frames import with_room_for_frames
from .pipelines import pipeline
from .statements import Body
from .to_ptx import AsyncToPtx, stem_of


@irdl_op_definition
class PendingKernelOp(IRDLOperation):
    """Holds the place of a kernel that is lowered apart. It exists only while a plan is being extracted."""

    name = "host.pending_kernel"
    values = var_operand_def()
    number = prop_def(Number)
    stem = prop_def(StringAttr)


_context = cache(context)


def _put_off(kernels: Sequence[KernelSlice]) -> None:
    for number, kernel in enumerate(kernels):
        properties = {"number": Number(number), "stem": StringAttr(stem_of(kernel.grid.label.data))}
        Rewriter.replace_op(
            kernel.grid, PendingKernelOp.create(operands=kernel.values, properties=properties)
        )


def _passes(options: Options) -> list[ModulePass]:
    """The passes below the `tile` level."""
    return pipeline("ptx", options, "tile")[len(pipeline("tile", options, "tile")) :]


def _apply(passes: Sequence[ModulePass], module: ModuleOp) -> None:
    for step in passes:
        step.apply(_context(), module)


def kernels_of(module: ModuleOp, options: Options) -> list[KernelSlice] | None:
    """Return the kernels of a module at the `tile` level, or None if they must be lowered together."""
    kernels = list(map(KernelSlice.of, all_of(tile.GridOp, module)))
    # It is enough if one kernel can obey `split`, and a watchdog's messages name the place of every wait.
    shares_split = any(number_or(x.grid.split, 1) > 1 and not k_loop_of(x.grid) for x in kernels)
    together = len(module.ops) > 1 or shares_split or options.watchdog
    return None if together or not all(kernel.can_move() for kernel in kernels) else kernels


def lowered_host(module: ModuleOp, kernels: Sequence[KernelSlice], options: Options) -> ModuleOp:
    """Return a lowered copy of the module, in which each of its kernels is pending."""
    values: dict[SSAValue, SSAValue] = {}
    copy = clone(module, values, closed=tile.GridOp)
    grids = all_of(tile.GridOp, copy)
    _put_off([KernelSlice(grid, [], [values[x] for x in own.values]) for grid, own in zip(grids, kernels)])
    verify(copy)
    _apply(_passes(options), copy)
    return copy


def module_of(kernel: KernelSlice) -> ModuleOp:
    """Copy a kernel into a module of its own."""
    top = kernel.grid.get_toplevel_object()
    assert isinstance(top, ModuleOp)
    return ModuleOp([kernel.function("part")], dict(top.attributes))


@with_room_for_frames
def lower_kernel(
    module: ModuleOp, options: Options, general: int | None = None
) -> tuple[func.FuncOp, list[SSAValue], dict[KernelOp, Body]]:
    """Lower the result of `module_of`, and leave its variants for any strides pending. With `general`, lower
    only the pending variant of that number.

    Return the lowered function, the values that stand for those of the pending op, and the kernels' bodies.
    """
    verify_body(function := entry_of(module, "part"))
    passes, given = _passes(options), placeholders(function)
    cut = list(map(type, passes)).index(Specialise) + 1
    _apply(passes[:cut], module)
    generals = _generals(module)
    if general is None:
        _put_off(generals)
    else:
        function = entry_of(module := module_of(generals[general]), "part")
        given = placeholders(function)
    *passes, last = passes[cut:]
    assert isinstance(last, AsyncToPtx)
    _apply(passes, module)
    bodies = last.outline(module)
    for kernel in bodies:
        verify(kernel)
    verify_body(function)
    return function, given, bodies


def _generals(module: ModuleOp) -> list[KernelSlice]:
    slices = (KernelSlice.of(grid) for grid in all_of(tile.GridOp, module) if _is_general(grid))
    return [kernel for kernel in slices if kernel.can_move()]


def _is_general(grid: tile.GridOp) -> bool:
    return grid.label.data.endswith(GENERAL) and isinstance(grid.parent_op(), scf.IfOp)


def is_default(grid: tile.GridOp, module: ModuleOp) -> bool:
    """Whether a kernel of a scheduled graph is what runs for aligned arrays if no special case applies.

    The scheduler tests for the special cases first, so the default is in the last `else`.
    """
    for branch in ancestors(grid, module):
        if isinstance(branch, scf.IfOp) and branch.false_region.blocks:
            tests_alignment = any(
                isinstance(x, tile.GridOp) and _is_general(x) for x in branch.false_region.ops
            )
            if branch.true_region.is_ancestor(grid) != tests_alignment:
                return False
    return True


class Digests:
    """Identifies the kernels of one module, in the same way in every process."""

    def __init__(self, module: ModuleOp, options: Options) -> None:
        self._digester, self._digests = Digester(), dict[Hashable, str]()
        self._settings = self._digester.digest((*module.attributes.items(), *_passes(options)))

    def of(self, kernel: KernelSlice) -> tuple[str, list[str]]:
        """Return a kernel's digest and its source locations. Those of equal digests correspond one to one."""
        places, sharing = places_of(ops_of(kernel.grid))
        if (digest := self._digests.get(key := (self._settings, kernel.key(), sharing))) is None:
            digest = self._digests[key] = self._digester.digest(key)
        return digest, places


class Needs(NamedTuple):
    """What one call needs of a module at the `tile` level. The interpreter lowers nothing else."""

    kernels: frozenset[int]
    fast: bool
    """Whether it takes any of the fast variants that `tile-specialise` makes."""
    general: bool

    def prune(self, module: ModuleOp) -> Callable[[ModuleOp], None]:
        """Drop the other kernels. Return a function that drops the other variants, once they are made."""
        for number, grid in enumerate(all_of(tile.GridOp, module)):
            if number not in self.kernels:
                _drop(grid)
        branches = set(all_of(scf.IfOp, module))

        def drop_variants(module: ModuleOp) -> None:
            for general in _generals(module):
                if (choice := general.grid.parent_op()) and choice not in branches:
                    for grid in all_of(tile.GridOp, choice):
                        if not (self.general if grid is general.grid else self.fast):
                            _drop(grid)

        return drop_variants


def _drop(grid: tile.GridOp) -> None:
    builder = Builder.before(grid)
    builder.insert(host.AssertOp(builder.constant(0, i1), "internal error: this kernel was not lowered"))
    erase(grid)
