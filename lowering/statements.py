"""A kernel's body as plain lists of statements, and its conversion to and from the `ptx` dialect.

The emitter writes this form and the printer reads it. It says what the dialect says, statement for op, but
keeps no lists of uses and has no cycles, and so costs a fraction of the time to build and to free. Ops are
made only when somebody asks for the IR.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import scf
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from ..dialects.internals import append, block_of, create, operands_of, ops_in
from ..dialects.ptx import InstructionOp, PrintOp, WaitOp
from ..dialects.ptx.instruction_op import REGISTER_TYPES
from ..dialects.ptx.instructions import Effect, Instruction


@dataclass(slots=True, eq=False)
class Register:
    """A value that is assigned once."""

    bits: int
    formula: "tuple[str, Sequence[Source]] | None" = None
    """The opcode and the sources that give it, if it is the only result of a pure instruction."""


Source = Register | int | str
"""A register, a literal (for a float, its bits) or a name."""


@dataclass(slots=True, eq=False)
class Statement:
    """An instruction, or one of the other forms below, whose sources are the operands of its op."""

    form: Instruction
    results: Sequence[Register]
    sources: Sequence[Source]
    location: LocationAttr
    guard: Register | None = None
    into: Sequence[Source] = ()
    """What the results hold beforehand."""
    bodies: Sequence["Body"] = ()


@dataclass(slots=True, eq=False)
class Body:
    arguments: Sequence[Register]
    statements: list[Statement]

    @property
    def yielded(self) -> Sequence[Register]:
        """What its last statement passes on. Only the body of a kernel has no such statement."""
        return self.statements[-1].sources  # pyright: ignore[reportReturnType]


def _form(kind: type[Operation]) -> Instruction:
    return Instruction(kind.name, Effect.WRITE, "", "", "", "")


_CONTROL = scf.ForOp, scf.WhileOp, scf.IfOp, scf.YieldOp, scf.ConditionOp
_FORMS: dict[type[Operation], Instruction] = {kind: _form(kind) for kind in _CONTROL}
_KINDS = {kind.name: kind for kind in _CONTROL}
FOR, WHILE, IF, YIELD, CONDITION = _FORMS.values()
WAIT = _form(WaitOp)
"""Its sources are the barrier and the parity, and then any watchdog's error word and code."""
PRINT = _form(PrintOp)
"""Its sources are the text, and then the values."""


def within(statements: Sequence[Statement]) -> Iterator[Statement]:
    """These statements and all those inside them, in the order of the text."""
    for statement in statements:
        yield statement
        for body in statement.bodies:
            yield from within(body.statements)


def remove_dead_code(body: Body) -> set[Register]:
    """Drop the instructions whose results nothing reads. Return the registers that come from outside."""
    needed, kept = set[Any](), list[Statement]()
    for statement in reversed(body.statements):
        if not needed.isdisjoint(statement.results) or statement.form.effect is Effect.WRITE:
            kept.append(statement)
            needed.difference_update(statement.results)
            needed.update(statement.sources, statement.into)
            needed.add(statement.guard)
            for inner in statement.bodies:
                needed |= remove_dead_code(inner)
    body.statements = kept[::-1]
    return {x for x in needed.difference(body.arguments) if type(x) is Register}


def to_ops(body: Body, values: dict[Source | None, Any] | None = None) -> Block:
    values = {} if values is None else values
    block = block_of(REGISTER_TYPES[x.bits] for x in body.arguments)
    values.update(zip(body.arguments, block.args))
    for statement in body.statements:
        form, sources = statement.form, [*map(values.get, statement.sources, statement.sources)]
        if kind := _KINDS.get(form.opcode):
            types = [REGISTER_TYPES[x.bits] for x in statement.results]
            op = create(kind, sources, types, {}, statement.location)
            for inner in statement.bodies:
                op.add_region(Region(to_ops(inner, values)))
            if form is IF and len(op.regions) == 1:
                op.add_region(Region())
        elif form is WAIT:
            op = WaitOp(sources[0], sources[1], (sources[2], sources[3]) if sources[2:] else None)
        elif form is PRINT:
            op = PrintOp(sources[0], sources[1:])
        else:
            into = [*map(values.get, statement.into, statement.into)]
            op = InstructionOp.of(form, sources, values.get(statement.guard), into)
        op.location = statement.location
        values.update(zip(statement.results, op.results))
        append(block, op)
    return block


def from_ops(block: Block, registers: dict[Any, Any] | None = None) -> Body:
    known: dict[Any, Any] = {} if registers is None else registers

    def defined(values: Sequence[SSAValue]) -> list[Register]:
        own = [Register(x.type.width.data) for x in values]  # pyright: ignore[reportAttributeAccessIssue]
        known.update(zip(values, own))
        return own

    body = Body(defined(block.args), [])
    for op in ops_in(block):
        guard, into, sources = None, (), operands_of(op)
        if isinstance(op, InstructionOp):
            form, sources, guard, into = op.parts()
        elif isinstance(op, WaitOp):
            form, sources = WAIT, [*sources, op.code.value.data] if op.code else sources
        elif isinstance(op, PrintOp):
            form, sources = PRINT, [op.text.data, *sources]
        else:
            form = _FORMS[type(op)]
        sources, into = [*map(known.get, sources, sources)], [*map(known.get, into, into)]
        bodies = [from_ops(inner, known) for region in op.regions for inner in region.blocks]
        results = defined(op.results)
        if form.effect is Effect.PURE and len(results) == 1 and guard is None:
            results[0].formula = form.opcode, sources
        body.statements.append(Statement(form, results, sources, op.location, known.get(guard), into, bodies))
    return body
