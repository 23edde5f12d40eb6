"""The emitter, which writes the statements of a kernel.

Pure instructions go through value numbering, so emitting one twice costs nothing and callers need not cache
their results. An instruction is reused in the body where it was emitted and in the bodies nested inside that
one. Dead code is removed at the end, so callers may also emit instructions speculatively.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, TypeVar

from xdsl.dialects.builtin import LocationAttr

from ..dialects.internals import NOWHERE
from ..dialects.ptx.instructions import SLOT_BITS, Effect, Instruction, find
from .statements import CONDITION, FOR, IF, WHILE, YIELD, Body, Register, Source, Statement, remove_dead_code

T = TypeVar("T")

Word = Register | int
"""A register, or a literal that stands for one. A literal predicate is 0 or 1."""

Writer = Callable[..., Sequence[Register] | None]
"""Emits a body's instructions, given its arguments, and returns the registers that it yields."""


@cache
def _form(opcode: str, results: int, sources: int) -> tuple[Instruction, bool, list[int], list[int]]:
    """An instruction, whether it is pure, the bits of its results, and the slots that take no literal."""
    form = find(opcode, results, sources)
    assert form is not None, f"no form of {opcode} has {results} results and {sources} sources"
    strict = [position for position, slot in enumerate(form.sources) if slot.isupper()]
    return form, form.effect is Effect.PURE, [SLOT_BITS[slot.lower()] for slot in form.results], strict


class Emitter:
    def __init__(self, features: frozenset[str]) -> None:
        self.features = features
        """The target's features, by which callers choose among instructions."""
        self.widens_with_prmt = False
        """Whether bf16 is widened with `prmt`, which ptxas does not merge with an earlier widening."""
        self.statements: list[Statement] = []
        """Those of the innermost open body."""
        self.location: LocationAttr = NOWHERE
        self._numbered: dict[Hashable, Any] = {}
        self._uses: Counter[tuple[Register | None, ...]] = Counter()

    def count_use(self, *registers: Register | None) -> int:
        """Count a use of this combination of registers, and return how many there have been."""
        self._uses[registers] += 1
        return self._uses[registers]

    def once(self, key: Hashable, write: Callable[[], T]) -> T:
        """Remember what some pure instructions give, for as long as they could be reused one by one."""
        if (known := self._numbered.get(key)) is None:
            known = self._numbered[key] = write()
        return known

    def append(
        self,
        form: Instruction,
        sources: Sequence[Source],
        like: Sequence[Register] = (),
        bodies: Sequence[Body] = (),
    ) -> Sequence[Register]:
        """Emit a statement that is not one instruction. Its results are as wide as those of `like`."""
        results = [Register(x.bits) for x in like]
        self.statements.append(Statement(form, results, sources, self.location, bodies=bodies))
        return results

    def __call__(self, opcode: str, *sources: Source) -> Register:
        """Emit an instruction with one result."""
        if result := self._numbered.get(key := (opcode, sources)):
            return result
        form, is_pure, (bits,), strict = _form(opcode, 1, len(sources))
        operands = self._in_registers(form, sources, strict) if strict else sources
        if is_pure:
            result = self._numbered[key] = Register(bits, key)
        else:
            result = Register(bits)
        self.statements.append(Statement(form, (result,), operands, self.location))
        return result

    def do(self, opcode: str, *sources: Source, guard: Word = 1) -> None:
        """Emit an instruction with no result."""
        if guard != 0:
            self.many(opcode, 0, *sources, guard=guard)

    def many(
        self, opcode: str, count: int, *sources: Source, guard: Word = 1, into: Sequence[Word] = ()
    ) -> Sequence[Register]:
        """Emit an instruction with `count` results. Where `guard` is false, they keep the values `into`."""
        form, is_pure, widths, strict = _form(opcode, count, len(sources))
        key = (opcode, sources, count) if is_pure and guard == 1 and not into else None
        if key and key in self._numbered:
            return self._numbered[key]
        operands, results = self._in_registers(form, sources, strict), tuple(map(Register, widths))
        predicate = None if guard == 1 else self.register(guard, 1)
        self.statements.append(Statement(form, results, operands, self.location, predicate, into))
        if key:
            self._numbered[key] = results
        return results

    def _in_registers(self, form: Instruction, sources: Sequence[Source], slots: list[int]) -> list[Source]:
        operands = list(sources)
        for position in slots:
            if isinstance(literal := operands[position], int):
                operands[position] = self.register(literal, SLOT_BITS[form.sources[position].lower()])
        return operands

    def register(self, word: Word, bits: int) -> Register:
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

    def _body(self, write: Writer, like: Sequence[Register] = (), end: Instruction = YIELD) -> Body:
        """Emit into a new body, whose arguments are as wide as the registers `like`."""
        outer, known, location = self.statements, len(self._numbered), self.location
        body = Body([Register(x.bits) for x in like], [])
        self.statements = body.statements
        self.append(end, write(*body.arguments) or ())
        while len(self._numbered) > known:
            self._numbered.popitem()
        self.statements, self.location = outer, location
        return body

    def branch(self, condition: Word, then: Writer, otherwise: Writer | None = None) -> Sequence[Register]:
        """Emit an if-else. If the condition is a literal, only the chosen body is emitted, inline."""
        if isinstance(condition, int):
            write = then if condition else otherwise
            return (write() if write else None) or ()
        bodies = [self._body(write) for write in (then, otherwise) if write]
        return self.append(IF, [condition], bodies[0].yielded, bodies)

    def loop(
        self, start: Word, stop: Word, step: Word, bits: int, body: Writer, carried: Sequence[Register] = ()
    ) -> Sequence[Register]:
        """Run `body(index, *carried)` for a signed index that rises from `start` by `step`."""
        bounds = [self.register(word, bits) for word in (start, stop, step)]
        return self.append(FOR, [*bounds, *carried], carried, [self._body(body, [bounds[0], *carried])])

    def loop_while(
        self, test: Callable[..., tuple[Word, Sequence[Register]]], body: Writer, carried: Sequence[Register]
    ) -> Sequence[Register]:
        """Emit a while loop. `test(*carried)` returns the condition, and the registers to forward."""

        def tested(*arguments: Register) -> list[Register]:
            condition, forwarded = test(*arguments)
            return [self.register(condition, 1), *forwarded]

        before = self._body(tested, carried, CONDITION)
        forwarded = before.yielded[1:]
        return self.append(WHILE, carried, forwarded, [before, self._body(body, forwarded)])

    def finish(self) -> Body:
        """The kernel's body, without the instructions whose results nothing reads."""
        if remove_dead_code(body := Body((), self.statements)):
            raise AssertionError("a register is used before its definition, or outside the body that has it")
        return body
