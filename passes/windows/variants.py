"""Lets the host plan choose between a kernel's fast variant and its general one."""

from collections.abc import Iterable
from functools import partial, reduce

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr, i1
from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.builder import Builder
from ..rewriting import move
from ..tile.specialise import GENERAL

GENERAL_WINDOWS = "_local"  # The suffix in the name of the variant whose kernel makes its own views.


def all_true(builder: Builder, tests: Iterable[SSAValue]) -> SSAValue:
    return reduce(partial(builder.apply, "and"), tests, builder.constant(1, i1))


def choose_variant(
    plan: Builder, suits: SSAValue, fast: tile.GridOp, general: tile.GridOp, suffix: str = GENERAL
) -> None:
    """Move the two kernels into a new branch on `suits`, and mark the general one's name."""
    choice = plan.insert(scf.IfOp(suits, [], [scf.YieldOp()], [scf.YieldOp()]))
    general.label = StringAttr(general.label.data + suffix)
    for variant, region in zip((fast, general), choice.regions):
        move([variant], plan.at_start(region.block))
