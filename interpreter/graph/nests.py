"""Runs any structured linalg op, with as many iterations in each NumPy call as its body allows.

- If every output is an associative reduction (see `reductions`), the whole nest runs at once.
- Otherwise the loops whose iterations write different elements run at once, and the others run in order, as
  for an argmax.
- A body that does more than compute scalars runs for one iteration at a time.

"At once" means in boxes of iterations that are small enough to bound memory use.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr, AffineDimExpr

from ...dialects.location import where
from ...dialects.upstream import linalg
from ...errors import ArgumentError
from .accesses import Box, OperandAccess, positions
from .machine import Machine, means
from .reductions import ReductionUpdate
from .scalars import wrapped
from .shaped import writable

MAX_ELEMENTS = 1 << 23  # The most in any value of a body: 32 MiB of f32, enough for BLAS to reach its peak.

_SCALAR_DIALECTS = ("arith", "math", "affine", "builtin")
_SCALAR_OPS = {"linalg.index", "linalg.yield", "scf.if", "scf.yield", "cf.assert"}
_SCALAR_OPS |= {"tensor.extract", "tensor.dim", "memref.load", "memref.dim"}


@means("linalg.index")
def _index(machine: Machine, op: linalg.IndexOp) -> Any:
    return machine.positions[op.dim.value.data]


@means(*(op.name for op in linalg.Linalg.operations if issubclass(op, linalg.StructuredOp)))
def _structured(machine: Machine, op: linalg.StructuredOp, *arrays: Any) -> list[Any]:
    extents = [machine.values[operand].shape[axis] for operand, axis in op.loop_sources()]
    if misfit := op.misfit(extents, [array.shape for array in arrays]):
        raise ArgumentError(f"{where(op)}: {op.name}: {misfit}")
    inputs, initial = arrays[: len(op.inputs)], arrays[len(op.inputs) :]
    outputs = [writable(op, operand, array) for operand, array in zip(op.outputs, initial)]
    if 0 not in extents:
        outer = machine.positions
        _NestEvaluator(machine, op, [*inputs, *outputs], extents).run()
        machine.positions = outer
    return outputs


def _is_scalar(op: Operation, body: Block) -> bool:
    """Whether `op` can run for many iterations at once."""
    if isinstance(op, scf.ForOp):  # Its bounds must be the same for all of them.
        owners = [bound.owner for bound in (op.lb, op.ub, op.step)]
        return all(isinstance(owner, arith.ConstantOp) or not body.is_ancestor(owner) for owner in owners)
    return op.dialect_name() in _SCALAR_DIALECTS or op.name in _SCALAR_OPS


class _NestEvaluator:
    def __init__(
        self, machine: Machine, op: linalg.StructuredOp, arrays: Sequence[Any], extents: list[int]
    ) -> None:
        self.machine, self.op, self.extents, self.body = machine, op, extents, op.body.block
        self.accesses = [
            OperandAccess(machine, op, array, map, extents) for array, map in zip(arrays, op.maps())
        ]
        self.outputs = self.accesses[len(op.inputs) :]
        assert self.body.last_op is not None
        self.yielded = self.body.last_op.operands

    def run(self) -> None:
        if not all(_is_scalar(op, self.body) for op in self.body.walk()):
            self._step_through(set(), one_at_a_time=True)
        elif reductions := self._reductions():
            self._reduce(reductions)
        else:
            self._step_through(self._independent_loops(), one_at_a_time=False)

    def _independent_loops(self) -> set[int]:
        declared = {loop for loop, kind in enumerate(self.op.iterators()) if kind == linalg.Iterator.PARALLEL}
        if all(output.separates(declared, self.extents) for output in self.outputs):
            return declared
        return {
            loop for loop in declared if all(AffineDimExpr(loop) in out.map.results for out in self.outputs)
        }

    def _step_through(self, independent: set[int], one_at_a_time: bool) -> None:
        stepped = [loop for loop in range(len(self.extents)) if loop not in independent]
        whole = [range(extent if loop in independent else 1) for loop, extent in enumerate(self.extents)]
        for box in _boxes(whole, [independent]):
            for point in itertools.product(*(range(self.extents[loop]) for loop in stepped)):
                for loop, position in zip(stepped, point):
                    box[loop] = range(position, position + 1)
                results = self.machine.run(self.body, self._enter(box, one_at_a_time))
                if len(results) > 1:  # One may be a view of another output's old elements.
                    results = [np.array(result) for result in results]
                for output, result in zip(self.outputs, results):
                    output.write(box, result)

    def _enter(self, box: Box, one_at_a_time: bool = False) -> list[np.ndarray]:
        """The body's arguments for a box of iterations."""
        self.machine.positions = positions(box)
        arguments = [access.read(box) for access in self.accesses]
        if one_at_a_time:
            self.machine.positions = [position.reshape(()) for position in self.machine.positions]
            return [argument.reshape(()) for argument in arguments]
        return arguments

    def _reductions(self) -> dict[int, ReductionUpdate] | None:
        """The reduction of each used output, if all have one. An exported row maximum has an unused index."""
        olds = self.body.args[len(self.op.inputs) :]
        wanted = [
            number
            for number, output in enumerate(self.op.outputs)
            if isinstance(output.type, MemRefType) or self.op.results[number].first_use is not None
        ]
        reductions = {number: ReductionUpdate.of(olds[number], self.yielded[number]) for number in wanted}
        found = {number: reduction for number, reduction in reductions.items() if reduction is not None}
        terms = _slice(self.body, [factor for reduction in found.values() for factor in reduction.factors])
        indices = [index for number in wanted for index in self.outputs[number].map.results]
        plain = not any(isinstance(index, AffineBinaryOpExpr) for index in indices)
        return found if plain and len(found) == len(wanted) and terms.isdisjoint(olds) else None

    def _reduce(self, reductions: dict[int, ReductionUpdate]) -> None:
        factors = [factor for reduction in reductions.values() for factor in reduction.factors]
        needed = _slice(self.body, factors)
        ops = [op for op in self.body.ops if op in needed]
        totals = {}
        for number, reduction in reductions.items():
            output = self.outputs[number]
            totals[number] = OperandAccess(
                self.machine, self.op, reduction.start(output.array), output.map, self.extents
            )
        spans = [*self._spans(ops), *(total.loops for total in totals.values())]
        for box in _boxes([range(extent) for extent in self.extents], spans):
            self.machine.values.update(zip(self.body.args, self._enter(box)))
            for op in ops:
                self.machine.execute(op)
            for number, reduction in reductions.items():
                axes = [loop for loop in range(len(box)) if loop not in totals[number].loops]
                values = [self.machine.values[factor] for factor in reduction.factors]
                reduction.add(totals[number].read(box), values, [len(part) for part in box], axes)
        for number, total in totals.items():
            array = self.outputs[number].array
            array[...] = wrapped(total.array, array.dtype)
        for value in (*self.body.args, *(result for op in ops for result in op.results)):
            del self.machine.values[value]

    def _spans(self, ops: Sequence[Operation]) -> list[set[int]]:
        """For each argument and each of these ops, the loops along which its value may vary."""
        spans: dict[SSAValue, set[int]] = {
            arg: access.loops for arg, access in zip(self.body.args, self.accesses)
        }
        found = list(spans.values())
        for op in ops:
            loops = {nested.dim.value.data for nested in op.walk() if isinstance(nested, linalg.IndexOp)}
            loops.update(*(spans.get(operand, ()) for nested in op.walk() for operand in nested.operands))
            spans.update(dict.fromkeys(op.results, loops))
            found.append(loops)
        return found


def _slice(body: Block, values: Sequence[SSAValue]) -> set[SSAValue | Operation]:
    """The backward slice of `values`, together with every op that may fail and its own slice."""
    needed: set[SSAValue | Operation] = set(values)
    for op in reversed(list(body.ops)[:-1]):
        if op.dialect_name() not in (*_SCALAR_DIALECTS, "linalg") or not needed.isdisjoint(op.results):
            needed.add(op)
            needed.update(operand for nested in op.walk() for operand in nested.operands)
    return needed


def _boxes(box: Box, spans: Sequence[set[int]]) -> Iterator[list[range]]:
    """Halve a box until a value that varies along any one of these sets of loops is small enough."""
    widest = max(spans, key=lambda loops: math.prod(len(box[loop]) for loop in loops))
    if math.prod(len(box[loop]) for loop in widest) <= MAX_ELEMENTS:
        yield list(box)
        return
    loop = max(sorted(widest), key=lambda loop: len(box[loop]))
    middle = len(box[loop]) // 2
    for half in (box[loop][:middle], box[loop][middle:]):
        yield from _boxes([*box[:loop], half, *box[loop + 1 :]], spans)
