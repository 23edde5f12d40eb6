"""Verifies a module, and reports the first fault in one message at the op's source line.

Beyond each op's own verifier, this checks what xDSL does not: that every value is defined before
it is used, and the rules in `upstream.checks`.
"""

from functools import cache

from xdsl.ir import ErasedSSAValue, Operation, Region, SSAValue
from xdsl.traits import NoTerminator, OpTrait
from xdsl.utils.exceptions import DiagnosticException

from .internals import once_per_form, operands_of, ops_in
from .location import refuse
from .schedule import verify_schedule
from .upstream.checks import CHECKS


class SelfVerifying(OpTrait):
    """Marks an op that only shares its name with one of xDSL's, and to which `CHECKS` does not apply."""


def verify(module: Operation) -> None:
    """Raise `CompileError` if `module` is not valid IR."""
    _verify(module, set())


def verify_body(function: Operation) -> None:
    """The same for the ops in a function that the compiler has made."""
    _verify_region(function, function.regions[0], set())


@cache
def _is_arithmetic(kind: type[Operation]) -> bool:
    return kind.name.startswith(("arith.", "math."))


def _verify(op: Operation, visible: set[SSAValue]) -> None:
    for number, operand in enumerate(() if visible.issuperset(operands_of(op)) else operands_of(op)):
        if operand not in visible:
            name = f"%{operand.name_hint}" if operand.name_hint else f"operand {number}"
            if isinstance(operand, ErasedSSAValue):
                raise refuse(op, f"{op.name} uses {name}, whose definition has been erased")
            raise refuse(
                op, f"{op.name} uses {name} before its definition, or outside the region that defines it"
            )
    for region in op.regions:
        _verify_region(op, region, visible)
    # Only its types and properties decide whether arithmetic is valid, unless it ends its block.
    (_verify_arithmetic if _is_arithmetic(type(op)) and op.next_op else _verify_alone)(op)


def _verify_alone(op: Operation) -> None:
    try:
        op.verify(verify_nested_ops=False)
        verify_schedule(op)
        if (check := CHECKS.get(op.name)) and not op.has_trait(SelfVerifying):
            check(op)
    except DiagnosticException as error:
        raise refuse(op, f"{op.name}: {' '.join(str(error).split())}") from None
    except (LookupError, AttributeError, AssertionError, TypeError, ValueError) as error:
        # A verifier may inspect an enclosing op that has not been verified yet, and that op may be at fault.
        if parent := op.parent_op():
            _verify_alone(parent)
        raise refuse(op, f"{op.name} is malformed ({type(error).__name__}: {error})") from error


_verify_arithmetic = once_per_form(_verify_alone)


def _verify_region(owner: Operation, region: Region, visible: set[SSAValue]) -> None:
    if (block := region.first_block) is None:
        return
    if block is not region.last_block:
        raise refuse(
            owner, f"{owner.name} has several blocks, but branches are not supported; use scf.if and scf.for"
        )
    if block.is_empty and not owner.has_trait(NoTerminator):
        raise refuse(owner, f"{owner.name} has an empty body; end it with a terminator")
    defined: list[SSAValue] = list(block.args)
    visible.update(defined)
    for op in ops_in(block):
        _verify(op, visible)
        visible.update(op.results)
        defined += op.results
    visible.difference_update(defined)
