"""Common subexpression elimination. It gives the result of xDSL's, but hashes each op only once."""

from collections.abc import Hashable
from functools import cache

from xdsl.ir import Operation, Region
from xdsl.rewriter import Rewriter
from xdsl.traits import IsolatedFromAbove, IsTerminator, MemoryEffectKind, NoMemoryEffect, get_effects
from xdsl.transforms.common_subexpression_elimination import (
    OperationInfo,
    has_other_side_effecting_op_in_between,
)
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from ..dialects.internals import operands_of


@cache
def _is_plain(kind: type[Operation]) -> bool:
    return kind.has_trait(NoMemoryEffect) and not kind.has_trait(IsTerminator)


def _key(op: Operation) -> Hashable:
    if op.regions:
        return OperationInfo(op)
    settings = [frozenset(own.items()) if own else None for own in (op.properties, op.attributes)]
    return type(op), operands_of(op), *[result.type for result in op.results], *settings


def cse(region: Region) -> None:
    """Replace each op by an equal one that dominates it, and erase the unused ones that have no effect."""
    dead: list[Operation] = []
    _eliminate(region, {}, dead)
    for op in dead:
        Rewriter.erase_op(op)


def _eliminate(region: Region, known: dict[Hashable, Operation], dead: list[Operation]) -> None:
    outer, loads = len(known), dict[Hashable, Operation]()
    for op in (op for block in region.blocks for op in block.ops):
        for inner in op.regions:
            _eliminate(inner, {} if op.has_trait(IsolatedFromAbove) else known, dead)
        effects = () if _is_plain(type(op)) else None if op.has_trait(IsTerminator) else get_effects(op)
        is_used = any([result.first_use for result in op.results])
        if not is_used and effects is not None and (_is_plain(type(op)) or is_trivially_dead(op)):
            dead.append(op)
            continue
        if effects is None or (effects and any(x.kind is not MemoryEffectKind.READ for x in effects)):
            continue
        earlier = (loads if effects else known).setdefault(key := _key(op), op)
        if effects and has_other_side_effecting_op_in_between(earlier, op):
            loads[key] = op
        elif earlier is not op:
            for old, new in zip(op.results, earlier.results):
                old.replace_all_uses_with(new)
            dead.append(op)
    while len(known) > outer:
        known.popitem()
