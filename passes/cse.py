"""Common subexpression elimination. It gives the result of xDSL's, but hashes each op only once."""

from collections.abc import Hashable, Set
from functools import cache

from xdsl.ir import Operation, Region
from xdsl.traits import (
    EffectInstance,
    IsolatedFromAbove,
    IsTerminator,
    MemoryEffect,
    MemoryEffectKind,
    MemoryReadEffect,
    MemoryWriteEffect,
    NoMemoryEffect,
    RecursiveMemoryEffect,
    get_effects,
)
from xdsl.transforms.common_subexpression_elimination import (
    OperationInfo,
    has_other_side_effecting_op_in_between,
)
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from ..dialects.internals import erase, is_used, operands_of, ops_in, replace_uses, walk

_READS = {EffectInstance(MemoryEffectKind.READ)}


@cache
def _is_plain(kind: type[Operation]) -> bool:
    return kind.has_trait(NoMemoryEffect) and not kind.has_trait(IsTerminator)


@cache
def _always_stays(kind: type[Operation]) -> bool:
    return kind.has_trait(MemoryWriteEffect) or not kind.has_trait(MemoryEffect)


@cache
def _only_reads(kind: type[Operation]) -> bool:
    return [type(trait) for trait in kind.get_traits_of_type(MemoryEffect)] == [MemoryReadEffect]


def _effects(op: Operation) -> Set[EffectInstance] | None:
    """None if the op is a terminator, or may write."""
    if not op.regions and _only_reads(type(op)):
        return _READS
    writes = any(map(_always_stays, map(type, walk(op) if op.has_trait(RecursiveMemoryEffect) else [op])))
    return None if writes or op.has_trait(IsTerminator) else get_effects(op)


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
        erase(op)


def _eliminate(region: Region, known: dict[Hashable, Operation], dead: list[Operation]) -> None:
    outer, loads = len(known), dict[Hashable, Operation]()
    for op in [op for block in region.blocks for op in ops_in(block)]:
        for inner in op.regions:
            _eliminate(inner, {} if op.has_trait(IsolatedFromAbove) else known, dead)
        if (effects := () if _is_plain(type(op)) else _effects(op)) is None:
            continue
        if not is_used(op) and (_is_plain(type(op)) or is_trivially_dead(op)):
            dead.append(op)
            continue
        if effects and any(x.kind is not MemoryEffectKind.READ for x in effects):
            continue
        earlier = (loads if effects else known).setdefault(key := _key(op), op)
        if effects and earlier is not op and has_other_side_effecting_op_in_between(earlier, op):
            loads[key] = op
        elif earlier is not op:
            for old, new in zip(op.results, earlier.results):
                replace_uses(old, new)
            dead.append(op)
    while len(known) > outer:
        known.popitem()
