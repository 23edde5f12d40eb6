"""Which ops may be removed, moved or repeated."""

from functools import cache

from xdsl.dialects import scf
from xdsl.ir import Operation
from xdsl.traits import IsTerminator, MemoryEffect, MemoryWriteEffect, NoMemoryEffect

from .flow import CONTROL

_ARITHMETIC = ("arith.", "math.")  # Some of these ops have no effect trait in xDSL.


@cache
def _has_effects(kind: type[Operation]) -> bool:
    if issubclass(kind, (*CONTROL, scf.YieldOp, scf.ConditionOp)) or kind.name.startswith(_ARITHMETIC):
        return False
    return kind.has_trait(MemoryWriteEffect) or not kind.has_trait(MemoryEffect)


def has_effects(op: Operation) -> bool:
    """Whether an op must stay even if its results are unused. Control flow has no effects of its own."""
    return _has_effects(type(op))


@cache
def _is_pure(kind: type[Operation]) -> bool:
    return kind.name.startswith(_ARITHMETIC) or (
        kind.has_trait(NoMemoryEffect) and not kind.has_trait(IsTerminator)
    )


def is_pure(op: Operation) -> bool:
    """Whether an op can be moved or repeated wherever its operands are available."""
    return _is_pure(type(op))
