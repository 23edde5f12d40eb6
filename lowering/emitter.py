"""The emitter, which builds the `ptx` ops of a kernel.

Pure instructions go through value numbering, so emitting one twice costs nothing and callers need not cache
their results. An instruction is reused in the block where it was emitted and in the blocks nested inside that
one. Dead code is removed at the end, so callers may also emit instructions speculatively.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from xdsl.dialects import scf
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ..dialects.internals import NOWHERE, append, block_of, create, erase, is_used, ops_in
from ..dialects.ptx import InstructionOp
from ..dialects.ptx.instruction_op import Source
from ..dialects.ptx.instructions import SLOT_BITS, Effect, find, forms

Word = SSAValue | int
"""A register, or a literal that stands for one. A literal predicate is 0 or 1."""

Body = Callable[..., Sequence[SSAValue] | None]
"""Emits a region's instructions, given its arguments, and returns the registers that it yields."""


@cache
def _register_slots(slots: str) -> list[tuple[int, int]]:
    """The position and width of each slot that takes no literal."""
    return [(position, SLOT_BITS[slot.lower()]) for position, slot in enumerate(slots) if slot.isupper()]


class Emitter:
    def __init__(self, features: frozenset[str]) -> None:
        self.features = features
        """The target's features, by which callers choose among instructions."""
        self.widens_with_prmt = False
        """Whether bf16 is widened with `prmt`, which ptxas does not merge with an earlier widening."""
        self.block = Block()
        self.location: LocationAttr = NOWHERE
        self._numbered: dict[tuple[Source, ...], Sequence[SSAValue]] = {}
        self._uses: Counter[tuple[SSAValue | None, ...]] = Counter()

    def count_use(self, *registers: SSAValue | None) -> int:
        """Count a use of this combination of registers, and return how many there have been."""
        self._uses[registers] += 1
        return self._uses[registers]

    def append(self, op: Operation) -> Sequence[SSAValue]:
        op.location = self.location
        append(self.block, op)
        return tuple(op.results)

    def __call__(self, opcode: str, *sources: Source) -> SSAValue:
        """Emit an instruction with one result."""
        return (self._numbered.get((opcode, 1, *sources)) or self.many(opcode, 1, *sources))[0]

    def do(self, opcode: str, *sources: Source, guard: Word = 1) -> None:
        """Emit an instruction with no result."""
        self.many(opcode, 0, *sources, guard=guard)

    def many(
        self, opcode: str, results: int, *sources: Source, guard: Word = 1, into: Sequence[Word] = ()
    ) -> Sequence[SSAValue]:
        """Emit any instruction. Where `guard` is false, the results keep the values in `into`."""
        instruction = find(opcode, results, len(sources))
        assert instruction is not None, f"no form of {opcode} has {results} results, {len(sources)} sources"
        if guard == 0 and not results:
            return ()
        key = (
            (opcode, results, *sources)
            if instruction.effect is Effect.PURE and guard == 1 and not into
            else None
        )
        if key is not None and key in self._numbered:
            return self._numbered[key]
        operands = list(sources)
        for position, bits in _register_slots(instruction.sources):
            if isinstance(literal := operands[position], int):
                operands[position] = self.register(literal, bits)
        predicate = None if guard == 1 else self.register(guard, 1)
        values = self.append(InstructionOp.of(instruction, operands, predicate, into, self.location))
        if key is not None:
            self._numbered[key] = values
        return values

    def register(self, word: Word, bits: int) -> SSAValue:
        """A register that holds `word`."""
        if not isinstance(word, int):
            return word
        return self("mov.pred" if bits == 1 else f"mov.b{bits}", int(word))

    # Predicate logic, which folds literals.

    def both(self, *predicates: Word) -> Word:
        result: Word = 1
        for predicate in dict.fromkeys(predicates):
            if predicate == 0:
                return 0
            if predicate != 1:
                result = predicate if result == 1 else self("and.pred", result, predicate)
        return result

    def either(self, a: Word, b: Word) -> Word:
        if a == 1 or b == 1:
            return 1
        return a if b == 0 or a is b else b if a == 0 else self("or.pred", a, b)

    def negate(self, predicate: Word) -> Word:
        return 1 - predicate if isinstance(predicate, int) else self("not.pred", predicate)

    def select(self, predicate: Word, a: Word, b: Word, bits: int) -> Word:
        if isinstance(predicate, int) or a == b:
            return a if predicate else b
        if bits == 1:
            return self.either(self.both(predicate, a), self.both(self.negate(predicate), b))
        return self(f"selp.b{bits}", a, b, predicate)

    # Structured control flow.

    @contextmanager
    def _inside(self, arguments: Sequence[SSAValue] = ()) -> Iterator[Block]:
        """Emit into a new block whose arguments are typed like the given registers."""
        outer, known = self.block, len(self._numbered)
        self.block = block_of([argument.type for argument in arguments])
        location = self.location
        yield self.block
        while len(self._numbered) > known:
            self._numbered.popitem()
        self.block, self.location = outer, location

    def _region(self, body: Body, arguments: Sequence[SSAValue] = ()) -> tuple[Region, Sequence[SSAValue]]:
        with self._inside(arguments) as block:
            yielded = body(*block.args) or ()
            self.append(create(scf.YieldOp, yielded, (), {}, NOWHERE))
        return Region(block), yielded

    def _control(
        self,
        kind: type[Operation],
        operands: Sequence[SSAValue],
        types: Sequence[Attribute],
        *regions: Region,
    ) -> Sequence[SSAValue]:
        op = create(kind, operands, types, {}, NOWHERE)
        for region in regions:
            op.add_region(region)
        return self.append(op)

    def branch(self, condition: Word, then: Body, otherwise: Body | None = None) -> Sequence[SSAValue]:
        """Emit an if-else. If the condition is a literal, only the chosen body is emitted, inline."""
        if isinstance(condition, int):
            body = then if condition else otherwise
            return (body() if body else None) or ()
        first, yielded = self._region(then)
        second = self._region(otherwise)[0] if otherwise else Region()
        types = [value.type for value in yielded]
        return self._control(scf.IfOp, [condition], types, first, second)

    def loop(
        self, start: Word, stop: Word, step: Word, bits: int, body: Body, carried: Sequence[SSAValue] = ()
    ) -> Sequence[SSAValue]:
        """Run `body(index, *carried)` for a signed index that rises from `start` by `step`."""
        bounds = [self.register(word, bits) for word in (start, stop, step)]
        region, _ = self._region(body, [bounds[0], *carried])
        types = [value.type for value in carried]
        return self._control(scf.ForOp, [*bounds, *carried], types, region)

    def loop_while(
        self, test: Callable[..., tuple[Word, Sequence[SSAValue]]], body: Body, carried: Sequence[SSAValue]
    ) -> Sequence[SSAValue]:
        """Emit a while loop. `test(*carried)` returns the condition, and the registers to forward."""
        with self._inside(carried) as before:
            condition, forwarded = test(*before.args)
            self.append(scf.ConditionOp.create(operands=[self.register(condition, 1), *forwarded]))
        after, _ = self._region(body, forwarded)
        types = [value.type for value in forwarded]
        return self._control(scf.WhileOp, carried, types, Region(before), after)

    def finish(self) -> Block:
        """The kernel's body, without the instructions whose results nothing reads."""
        _remove_dead_code(self.block)
        return self.block


def _remove_dead_code(block: Block) -> None:
    for op in reversed(ops_in(block)):
        if not isinstance(op, InstructionOp):
            for region in reversed(op.regions):
                for inner in region.blocks:
                    _remove_dead_code(inner)
        elif not is_used(op) and forms(op.opcode)[0].effect is not Effect.WRITE:
            erase(op)
