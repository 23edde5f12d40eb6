"""Kernels, their launches, and the two statements that print as more than one instruction."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Self

from xdsl.dialects import scf
from xdsl.dialects.builtin import (
    I64,
    ArrayAttr,
    FlatSymbolRefAttr,
    IndexType,
    IntegerAttr,
    StringAttr,
    SymbolNameConstraint,
    SymbolRefAttr,
    i32,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    ParsePropInAttrDict,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator, SymbolOpInterface, SymbolTable
from xdsl.utils.exceptions import VerifyException

from ...hardware.architectures import is_fallback
from ..async_copy import MapType
from ..internals import QuickIsolation, walk
from ..tile import ViewType, dtype_of, is_scalar
from .instruction_op import REGISTER_TYPES, InstructionOp

ADDRESS_BYTES = 8
TENSOR_MAP_BYTES = 128
PARAMETER_BYTES = (1, 2, 4, 8, TENSOR_MAP_BYTES)
MAX_THREADS = 1024
MAX_CLUSTER = 8  # Larger clusters are not portable, and the driver refuses them by default.

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*|_[A-Za-z0-9_]+")


class NamedRange(NamedTuple):
    """A named range: the bytes of a shared buffer, or the warps of a role."""

    name: str
    start: int
    size: int


@lru_cache(1024)
def _integer(value: int) -> IntegerAttr[I64]:
    return IntegerAttr(value, i64)


def _spans_attr(spans: Sequence[NamedRange]) -> ArrayAttr[Attribute] | None:
    rows = [ArrayAttr([StringAttr(name), _integer(start), _integer(size)]) for name, start, size in spans]
    return ArrayAttr(rows) if rows else None


def _spans(attribute: ArrayAttr[Attribute] | None) -> list[NamedRange]:
    spans: list[NamedRange] = []
    for row in attribute or ():
        match row.data if isinstance(row, ArrayAttr) else None:
            case (StringAttr() as name, IntegerAttr() as start, IntegerAttr() as size):
                spans.append(NamedRange(name.data, start.value.data, size.value.data))
            case _:
                raise VerifyException(f'lists {row}, where each entry must read ["name", start, size]')
    return spans


@irdl_op_definition
class KernelOp(IRDLOperation):
    """A GPU kernel: the program that each thread of a one-dimensional grid runs.

        ptx.kernel @total parameters [8] threads 32 cluster 1 shared 0 {
          %total = ptx.op "ld.param.b64" ["param0"] : i64
          %lane = ptx.op "mov.u32" "%tid.x" : i32
          ptx.op "red.global.add.u32" [%total+0], %lane
        }

    `parameters` gives the sizes of `param0`, `param1` and so on; a parameter of 128 bytes is a tensor map. A
    kernel with `messages` takes one more parameter, the address of a 32-bit error word. A failed check stores
    the index of its message, plus 1, in that word.

    `resident` asks ptxas to leave enough registers for that many blocks per multiprocessor. `buffers` and
    `roles` name ranges of shared memory and of warps, for the checker's reports. `fallback` means the same as
    on `host.launch`. Control flow is `scf.for`, `scf.while` and `scf.if` on registers.

    Each of `tables` is a range of parameters, all of 8 or all of 128 bytes. It is declared as one array under
    the name of the first, so that the kernel can index it.
    """

    name = "ptx.kernel"
    sym_name = prop_def(SymbolNameConstraint())
    parameters = prop_def(ArrayAttr[IntegerAttr[I64]])
    threads = prop_def(IntegerAttr[I64])
    cluster = prop_def(IntegerAttr[I64])
    shared = prop_def(IntegerAttr[I64])
    fallback = opt_prop_def(IntegerAttr[I64])
    resident = opt_prop_def(IntegerAttr[I64])
    messages = opt_prop_def(ArrayAttr[StringAttr])
    buffers = opt_prop_def(ArrayAttr[Attribute])
    roles = opt_prop_def(ArrayAttr[Attribute])
    tables = opt_prop_def(ArrayAttr[Attribute])
    body = region_def("single_block")
    traits = traits_def(QuickIsolation(), NoTerminator(), SymbolOpInterface())

    def __init__(
        self,
        name: str,
        body: Block,
        *,
        parameters: Sequence[int],
        threads: int,
        cluster: int = 1,
        shared_bytes: int = 0,
        fallback: int | None = None,
        resident: int | None = None,
        messages: Sequence[str] = (),
        buffers: Sequence[NamedRange] = (),
        roles: Sequence[NamedRange] = (),
        tables: Sequence[NamedRange] = (),
    ) -> None:
        properties = {
            "sym_name": StringAttr(name),
            "parameters": ArrayAttr(map(_integer, parameters)),
            "threads": _integer(threads),
            "cluster": _integer(cluster),
            "shared": _integer(shared_bytes),
            "fallback": None if fallback is None else _integer(fallback),
            "resident": None if resident is None else _integer(resident),
            "messages": ArrayAttr(map(StringAttr, messages)) if messages else None,
            "buffers": _spans_attr(buffers),
            "roles": _spans_attr(roles),
            "tables": _spans_attr(tables),
        }
        super().__init__(properties=properties, regions=[Region(body)])

    @property
    def kernel_name(self) -> str:
        return self.sym_name.data

    @property
    def thread_count(self) -> int:
        return self.threads.value.data

    @property
    def cluster_size(self) -> int:
        return self.cluster.value.data

    @property
    def fallback_size(self) -> int | None:
        return None if self.fallback is None else self.fallback.value.data

    @property
    def shared_bytes(self) -> int:
        return self.shared.value.data

    @property
    def parameter_bytes(self) -> list[int]:
        """The size of each argument of a launch. The error word's address is not among them."""
        return [size.value.data for size in self.parameters]

    @property
    def error_messages(self) -> list[str]:
        return [message.data for message in self.messages or ()]

    @property
    def buffer_spans(self) -> list[NamedRange]:
        return _spans(self.buffers)

    @property
    def role_spans(self) -> list[NamedRange]:
        return _spans(self.roles)

    @property
    def declared_parameters(self) -> list[range]:
        """The arguments that each parameter of the PTX holds. The error word's address is the last."""
        count = len(self.parameters) + bool(self.messages)
        inner = {n for _, start, size in _spans(self.tables) for n in range(start + 1, start + size)}
        starts = [number for number in range(count) if number not in inner]
        return [range(*pair) for pair in pairwise([*starts, count])]

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        printer.print_string(f" parameters {self.parameter_bytes} threads {self.thread_count}")
        printer.print_string(f" cluster {self.cluster_size} shared {self.shared_bytes}")
        rest = {name: value for name, value in self.properties.items() if name in _OPTIONAL_PROPERTIES}
        printer.print_op_attributes(rest | self.attributes, print_keyword=True)
        printer.print_string(" ")
        printer.print_region(self.body, print_empty_block=False)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_count() -> Attribute:
            if (count := parser.parse_integer(allow_boolean=False, allow_negative=False)) >= 2**31:
                parser.raise_error(f"{count} is too large")
            return _integer(count)

        properties: dict[str, Attribute] = {"sym_name": parser.parse_symbol_name()}
        parser.parse_keyword("parameters")
        properties["parameters"] = ArrayAttr(
            parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parse_count)
        )
        for name in ("threads", "cluster", "shared"):
            parser.parse_keyword(name)
            properties[name] = parse_count()
        rest = parser.parse_optional_attr_dict_with_keyword()
        attributes = dict(rest.data) if rest else {}
        properties |= {name: attributes.pop(name) for name in _OPTIONAL_PROPERTIES if name in attributes}
        body = parser.parse_region()
        if not body.blocks:
            body.add_block(Block())
        return cls.create(properties=properties, attributes=attributes, regions=[body])

    def verify_(self) -> None:
        if not _IDENTIFIER.fullmatch(self.kernel_name):
            raise VerifyException("needs a name of ASCII letters, digits and underscores, as PTX does")
        if not 0 < self.thread_count <= MAX_THREADS or self.thread_count % 32:
            raise VerifyException(
                f"has {self.thread_count} threads; use a multiple of 32 up to {MAX_THREADS}"
            )
        if not 0 < self.cluster_size <= MAX_CLUSTER:
            raise VerifyException(f"has clusters of {self.cluster_size} blocks; use 1 to {MAX_CLUSTER}")
        if self.fallback_size is not None and not is_fallback(self.fallback_size, self.cluster_size):
            raise VerifyException("needs a fallback that is smaller than its cluster, and divides it")
        if any(size not in PARAMETER_BYTES for size in self.parameter_bytes):
            raise VerifyException(
                f"has parameters of {self.parameter_bytes} bytes; each must be in {PARAMETER_BYTES}"
            )
        if self.body.block.args:
            raise VerifyException("takes no block arguments; read parameters with ld.param")
        for name, start, size in self.buffer_spans:
            if not 0 <= start <= start + size <= self.shared_bytes:
                raise VerifyException(
                    f"has {self.shared_bytes} bytes of shared memory, and {name} lies outside"
                )
        for name, start, size in self.role_spans:
            if not 0 <= start < start + size <= self.thread_count // 32:
                raise VerifyException(
                    f"has {self.thread_count // 32} warps, and the role {name} lies outside"
                )
        for name, start, size in _spans(self.tables):
            entries = self.parameter_bytes[start : start + size]
            if start < 0 or entries not in ([ADDRESS_BYTES] * size, [TENSOR_MAP_BYTES] * size):
                raise VerifyException(f"needs the table {name} to be parameters of 8 or of 128 bytes each")
        for op in walk(self)[1:]:
            self._verify_statement(op)

    def _verify_statement(self, op: Operation) -> None:
        if isinstance(op, InstructionOp):
            if (number := op.parameter) is not None and not any(
                own.start == number for own in self.declared_parameters
            ):
                count = len(self.declared_parameters)
                raise VerifyException(f"has {count} parameters, but {op.opcode} reads param{number}")
        elif not isinstance(op, _STATEMENTS):
            raise VerifyException(
                f"holds {op.name}; a kernel holds only ptx ops, scf.for, scf.while and scf.if"
            )
        elif isinstance(op, scf.ForOp) and op.lb.type not in (i32, i64):
            raise VerifyException(f"holds an scf.for that counts in {op.lb.type}; use i32 or i64")
        elif isinstance(op, scf.YieldOp | scf.ConditionOp) and op.parent is self.body.block:
            raise VerifyException(f"ends in {op.name}; its body needs no terminator")
        elif not all(type in REGISTER_TYPES.values() for type in op.operand_types):
            raise VerifyException(f"holds {op.name} on a value that is no register; use i1, i16, i32 or i64")


_OPTIONAL_PROPERTIES = ("fallback", "resident", "messages", "buffers", "roles", "tables")


@irdl_op_definition
class LaunchOp(IRDLOperation):
    """Launch a kernel on the host plan's stream. With zero blocks, nothing is launched.

        ptx.launch @total blocks %count (%view, %size : !tile.view<?xf32>, index)

    A view is passed as its 64-bit address, a tensor map as its 128 bytes, and a scalar by value:
    an `index` in 8 bytes and an `i1` in one.
    """

    name = "ptx.launch"
    callee = prop_def(FlatSymbolRefAttr)
    blocks = operand_def(IndexType)
    arguments = var_operand_def()
    assembly_format = "$callee `blocks` $blocks ` ` `(` ($arguments^ `:` type($arguments))? `)` attr-dict"

    def __init__(self, kernel: str, blocks: SSAValue, arguments: Sequence[SSAValue]) -> None:
        super().__init__(operands=[blocks, arguments], properties={"callee": SymbolRefAttr(kernel)})

    @property
    def kernel(self) -> KernelOp:
        kernel = SymbolTable.lookup_symbol(self, self.callee)
        if not isinstance(kernel, KernelOp):
            raise VerifyException(f"launches {self.callee}, but the module has no ptx.kernel of that name")
        return kernel

    def verify_(self) -> None:
        if (sizes := list(map(_passed_bytes, self.arguments.types))) != (
            wanted := self.kernel.parameter_bytes
        ):
            raise VerifyException(f"passes arguments of {sizes} bytes, but {self.callee} takes {wanted}")


def _passed_bytes(type: Attribute) -> int:
    if isinstance(type, MapType):
        return TENSOR_MAP_BYTES
    if isinstance(type, ViewType):
        return ADDRESS_BYTES
    if not is_scalar(type):
        raise VerifyException(f"passes views, tensor maps and scalars, not {type}")
    return dtype_of(type).bytes


@irdl_op_definition
class WaitOp(IRDLOperation):
    """Spin on `mbarrier.try_wait` until the barrier's phase of the given parity has completed.

        ptx.mbarrier.wait %barrier, %parity
        ptx.mbarrier.wait %barrier, %parity watchdog %word {code = 1 : i32}

    With a watchdog, a wait that lasts about two seconds stores `code` in the error word and traps.
    """

    name = "ptx.mbarrier.wait"
    barrier = operand_def(i32)
    parity = operand_def(i32)
    error_word = opt_operand_def(i64)
    code = opt_prop_def(IntegerAttr)
    irdl_options = (ParsePropInAttrDict(),)
    assembly_format = "$barrier `,` $parity (`watchdog` $error_word^)? attr-dict"

    def __init__(
        self, barrier: SSAValue, parity: SSAValue, watchdog: tuple[SSAValue, int] | None = None
    ) -> None:
        word, code = (watchdog[0], IntegerAttr(watchdog[1], i32)) if watchdog else (None, None)
        super().__init__(operands=[barrier, parity, word], properties={"code": code})

    def verify_(self) -> None:
        if (self.error_word is None) != (self.code is None):
            raise VerifyException("needs both an error word and a code for its watchdog, or neither")


@irdl_op_definition
class PrintOp(IRDLOperation):
    """Call `vprintf` from each thread. Every value takes 64 bits: use `%lld`, `%llu` and `%g`.

    ptx.print "row %lld is %g\\n" (%row, %value)
    """

    name = "ptx.print"
    text = prop_def(StringAttr)
    values = var_operand_def(i64)
    assembly_format = "$text ` ` `(` $values `)` attr-dict"

    def __init__(self, text: str, values: Sequence[SSAValue]) -> None:
        super().__init__(operands=[values], properties={"text": StringAttr(text)})

    def verify_(self) -> None:
        text = self.text.data.replace("%%", "")
        fields = re.findall(r"%(?:ll[du]|(?:\.\d+)?g)", text)
        if not len(fields) == text.count("%") == len(self.values):
            raise VerifyException(f"needs one %lld, %llu or %g for each of its {len(self.values)} values")


_STATEMENTS = (WaitOp, PrintOp, scf.ForOp, scf.WhileOp, scf.IfOp, scf.YieldOp, scf.ConditionOp)
