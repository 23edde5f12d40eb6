"""Mutants of a kernel at the `async` level: its IR with one step of its synchronisation broken."""

from functools import partial
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from warploom.dialects import async_copy, mbarrier, mma, tensor_memory, warp
from warploom.dialects.builder import Builder
from warploom.dialects.definition import Number, Word
from warploom.dialects.location import where

ORDERING = (
    mbarrier.BarrierOp,
    async_copy.GroupOp,
    mma.WaitOp,
    warp.OrderingOp,
    warp.SyncOp,
    warp.ClusterArriveOp,
    tensor_memory.OrderOp,
    tensor_memory.CompleteOp,
    tensor_memory.FreeOp,
)
# How much to change each count by. A wait for fewer pending groups is only slower, so that one only grows.
COUNTS = {"arrivals": (-1, 1), "expect": (-16, 16), "pending": (1,)}
# Properties that make an op reach more warps or blocks, and what a mutant has in their place.
NARROWINGS = {"everywhere": None, "both": None, "multicast": None, "scope": Word("warp"), "per": Word("role")}


class Mutant(NamedTuple):
    op: Operation
    """The op that is changed, as it stands in the original."""
    change: str
    module: ModuleOp

    def __str__(self):
        return f"{self.op.name} at {where(self.op)}: {self.change}"


def _delete(op):
    op.detach()
    op.erase()


def _flip_parity(op):
    op.operands = [op.barriers, op.slot, Builder.before(op).apply("xor", op.parity, 1)]


def _set(name, value, op):
    del op.properties[name]
    if value is not None:
        op.properties[name] = value


def _changes(op):
    if isinstance(op, ORDERING):
        yield "deleted", _delete
    if isinstance(op, mbarrier.WaitOp):
        yield "parity flipped", _flip_parity
    for name, old in op.properties.items():
        for count in (old.data + step for step in COUNTS.get(name, ())):
            if count > 0:
                yield f"`{name}` changed to {count}", partial(_set, name, Number(count))
        if name in NARROWINGS and old != NARROWINGS[name]:
            yield f"`{name}` narrowed", partial(_set, name, NARROWINGS[name])


def mutants(module, launch):
    """Every mutant of one launch of a module, each in a copy."""
    for position, op in enumerate(module.walk()):
        for change, apply in _changes(op) if launch.is_ancestor(op) else ():
            copy = module.clone()
            apply(list(copy.walk())[position])
            yield Mutant(op, change, copy)
