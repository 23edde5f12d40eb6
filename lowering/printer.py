"""Printing the `ptx` dialect as the text that the driver, ptxas and the simulator read.

Each `ptx.op` is one line. Structured control flow becomes labels and branches here, and the copies
that SSA implies become `mov`s where `registers.py` could not give both sides one name.
The text is pure ASCII, since ptxas refuses anything else even in a comment.
"""

from collections.abc import Hashable, Sequence
from itertools import count, islice
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ..dialects.internals import operands_of, ops_in
from ..dialects.levels import architecture_of
from ..dialects.ptx import InstructionOp, KernelOp, PrintOp, WaitOp
from ..dialects.ptx.instruction_op import Source
from ..dialects.ptx.instructions import SHARED_ALIGNMENT, SHARED_MEMORY
from ..dialects.ptx.ops import ADDRESS_BYTES, TENSOR_MAP_BYTES
from ..hardware.architectures import Architecture
from .registers import PREFIXES, RegisterNames, bits_of
from .versions import oldest_version

WATCHDOG_CYCLES = 4_000_000_000  # About two seconds.

_LONG_LOOP = 48  # In a loop of this many instructions, the loop overhead is negligible.
_DECLARE_SHARED = f".extern .shared .align {SHARED_ALIGNMENT} .b8 {SHARED_MEMORY}[];\n"
_DECLARE_VPRINTF = ".extern .func (.param .b32 status) vprintf(.param .b64 text, .param .b64 values);\n"
_AS_FORMAT = str.maketrans({"{": "{{", "}": "}}", "\0": "{", "\1": "}"})
_TYPES = {1: "pred", 16: "b16", 32: "b32", 64: "b64", 128: "b128"}


def print_kernel(kernel: KernelOp, *, annotated: bool = False) -> str:
    """A complete PTX module of one kernel.

    `annotated` adds comments with the names of buffers and roles and with source locations, which the
    checker's reports quote. Without them the text depends on nothing but what the kernel does.
    """
    return join_kernels([kernel_text(kernel, annotated)], architecture_of(kernel))


def print_module(module: ModuleOp, *, annotated: bool = False) -> str:
    """One PTX module with all the kernels of a program."""
    texts = [kernel_text(op, annotated) for op in module.ops if isinstance(op, KernelOp)]
    return join_kernels(texts, architecture_of(module))


class KernelText(NamedTuple):
    entry: str
    strings: Sequence[str]
    """The declarations of the format strings that the kernel prints."""


def kernel_text(kernel: KernelOp, annotated: bool = False) -> KernelText:
    printer = _KernelPrinter(kernel, annotated)
    return KernelText(printer.entry(), printer.strings)


def join_kernels(texts: Sequence[KernelText], target: Architecture) -> str:
    strings = [string for text in texts for string in text.strings]
    entries = "".join(text.entry for text in texts)
    header = f".version {oldest_version(entries, target)}\n.target {target.name}\n.address_size 64\n\n"
    declarations = [_DECLARE_SHARED, _DECLARE_VPRINTF if strings else "", *strings]
    return "".join([header, *declarations, entries])


def kernel_in(module: str) -> KernelText:
    """The inverse of `join_kernels`, for a module of one kernel."""
    start = module.index("\n.visible .entry ")
    lines = module[:start].splitlines(keepends=True)
    return KernelText(module[start:], [line for line in lines if line.startswith(".global ")])


def renamed(module: str, old: str, new: str) -> str:
    """Give the only kernel of a PTX module another name."""
    return module.replace(f".entry {old}(", f".entry {new}(").replace(f" {old}$text", f" {new}$text")


def _parameter(arguments: range, size: int) -> str:
    name, length = f"param{arguments.start}", len(arguments)
    if size == TENSOR_MAP_BYTES:
        return f"\n    .param .align 64 .b8 {name}[{size * length}]"
    return f"\n    .param .b{8 * size} {name}" + f"[{length}]" * (length > 1)


def _ascii(text: str) -> str:
    return text.encode("unicode_escape").decode()


def _literal(value: int, slot: str) -> str:
    if slot == "f":
        return f"0f{value % 2**32:08X}"
    if slot == "d":
        return f"0d{value % 2**64:016X}"
    return str(value) if abs(value) < 1 << 20 else hex(value)


def _is_one(value: SSAValue) -> bool:
    owner = value.owner
    return (
        isinstance(owner, InstructionOp)
        and owner.opcode.startswith("mov.")
        and owner.parts()[1:3] == ([1], None)
    )


def _stays_rolled(loop: scf.ForOp) -> bool:
    """Unrolling a long loop, or one that waits on barriers or issues wgmmas, costs registers and JIT time."""
    return any(
        position >= _LONG_LOOP
        or isinstance(op, WaitOp)
        or (isinstance(op, InstructionOp) and op.opcode.startswith("wgmma"))
        for position, op in enumerate(loop.walk())
    )


def _template(op: InstructionOp) -> str:
    """The op's line, as a format that takes the names of its results and then those of its operands."""
    instruction, sources, guard, _ = op.parts()
    fields = map("\0{}\1".format, count())
    results = instruction.results_format.format(*islice(fields, len(op.results)))
    texts = (
        _literal(x, slot) if isinstance(x, int) else x if isinstance(x, str) else next(fields)
        for x, slot in zip(sources, instruction.sources)
    )
    operands = instruction.sources_format.format(*texts)
    prefix = "" if guard is None else f"@{next(fields)} "
    line = f"{prefix}{instruction.opcode} {results}{', ' if results and operands else ''}{operands}"
    return f"    {line.rstrip()};".translate(_AS_FORMAT)


class _KernelPrinter:
    def __init__(self, kernel: KernelOp, annotated: bool) -> None:
        self.kernel = kernel
        self.annotated = annotated
        self.names = RegisterNames(kernel.body.block)
        self.lines: list[str] = []
        self.templates: dict[Hashable, str] = {}
        self.strings: list[str] = []
        self.printed_values = 0
        self.labels = 0
        self.location: FileLineColLoc | None = None

    def entry(self) -> str:
        kernel = self.kernel
        self.block(kernel.body.block)
        self.emit("ret")
        sizes = kernel.parameter_bytes + [ADDRESS_BYTES] * bool(kernel.error_messages)
        parameters = [_parameter(own, sizes[own.start]) for own in kernel.declared_parameters]
        head = [
            f"\n.visible .entry {kernel.kernel_name}({','.join(parameters)})",
            f".reqntid {kernel.thread_count}",
        ]
        if kernel.resident is not None:
            head.append(f".minnctapersm {kernel.resident.value.data}")
        if kernel.fallback:  # The launch supplies both cluster sizes.
            head += [".explicitcluster", f".maxclusterrank {kernel.cluster_size}"]
        elif kernel.cluster_size > 1:
            head += [".explicitcluster", f".reqnctapercluster {kernel.cluster_size}"]
        return "\n".join([*head, "{", *(f"    {line}" for line in self.declarations()), *self.lines, "}\n"])

    def declarations(self) -> list[str]:
        lines: list[str] = []
        if self.annotated:
            for kind, spans in (("shared", self.kernel.buffer_spans), ("role", self.kernel.role_spans)):
                lines += [f"// {kind} {_ascii(name)} {start} {size}" for name, start, size in spans]
        lines += [
            f".reg .{_TYPES[bits]} {PREFIXES[bits]}<{n}>;" for bits, n in sorted(self.names.counts.items())
        ]
        if self.strings:
            lines.append(f".local .align 8 .b8 printed[{8 * max(1, self.printed_values)}];")
        return lines

    def emit(self, *instructions: str) -> None:
        self.lines += [f"    {instruction};" for instruction in instructions]

    def new_label(self, kind: str) -> str:
        self.labels += 1
        return f"${kind}_{self.labels}"

    def place(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def text(self, source: Source) -> str:
        if isinstance(source, int):
            return _literal(source, "r")
        return source if isinstance(source, str) else self.names[source]

    def block(self, block: Block) -> Sequence[SSAValue]:
        """Print a block's statements, and return what its terminator passes on."""
        for op in ops_in(block):
            if self.annotated:
                self.locate(op)
            match op:
                case InstructionOp():
                    self.instruction(op)
                case WaitOp():
                    self.wait(op)
                case PrintOp():
                    self.call_vprintf(op)
                case scf.ForOp():
                    self.for_loop(op)
                case scf.WhileOp():
                    self.while_loop(op)
                case scf.IfOp():
                    self.conditional(op)
                case _:
                    return op.operands
        return ()

    def locate(self, op: Operation) -> None:
        at = op.location
        if at is not self.location and isinstance(at, FileLineColLoc) and at != self.location:
            self.lines.append(f"    // at {_ascii(at.filename.data)}:{at.line.data}:{at.column.data}")
            self.location = at

    def instruction(self, op: InstructionOp) -> None:
        registers, properties = operands_of(op), op.properties
        if "tied" in properties:
            _, sources, guard, into = op.parts()
            if self.copy(op.results, into) and op.opcode.startswith("wgmma"):
                self.emit("wgmma.fence.sync.aligned")  # The program's own fence came before these copies.
            registers = [x for x in (*sources, guard) if not isinstance(x, int | str | None)]
        key = id(properties["opcode"]), id(properties["literals"]), len(op.results), *properties
        line = self.templates.get(key) or self.templates.setdefault(key, _template(op))
        self.lines.append(line.format(*map(self.names.__getitem__, (*op.results, *registers))))

    def copy(self, targets: Sequence[SSAValue], sources: Sequence[Source]) -> bool:
        """Emit a parallel copy, first saving any source that is also a target. Return whether any moved."""
        names = zip(map(self.names.__getitem__, targets), map(self.text, sources), targets)
        if not (moves := [(target, source, bits_of(x)) for target, source, x in names if target != source]):
            return False
        overwritten = {target for target, _, _ in moves}
        saved: dict[str, str] = {}
        for _, source, bits in moves:
            if source in overwritten and source not in saved:
                saved[source] = self.names.fresh(bits)
                self.emit(f"mov.{_TYPES[bits]} {saved[source]}, {source}")
        self.emit(
            *(f"mov.{_TYPES[bits]} {target}, {saved.get(source, source)}" for target, source, bits in moves)
        )
        return True

    def for_loop(self, op: scf.ForOp) -> None:
        index, *carried = op.body.block.args
        bits, again = bits_of(index), self.names.fresh(1)
        i, stop, step = self.names[index], self.names[op.ub], self.names[op.step]
        top, end = self.new_label("loop"), self.new_label("done")
        self.copy([index, *carried], [op.lb, *op.iter_args])
        self.emit(f"setp.lt.s{bits} {again}, {i}, {stop}", f"@!{again} bra {end}")
        self.place(top)
        if _stays_rolled(op):
            self.emit('.pragma "nounroll"')
        self.copy(carried, self.block(op.body.block))
        advance = f"add.s{bits} {i}, {i}, {step}"
        if _is_one(op.step):
            self.emit(advance, f"setp.lt.s{bits} {again}, {i}, {stop}")
        else:  # The last step may overflow, so compare it with what is left.
            left = self.names.fresh(bits)
            self.emit(f"sub.s{bits} {left}, {stop}, {i}", f"setp.gt.u{bits} {again}, {left}, {step}", advance)
        self.emit(f"@{again} bra {top}")
        self.place(end)

    def while_loop(self, op: scf.WhileOp) -> None:
        before, after = op.before_region.block, op.after_region.block
        top, end = self.new_label("loop"), self.new_label("done")
        self.copy(before.args, op.arguments)
        self.place(top)
        condition, *forwarded = self.block(before)
        self.copy(after.args, forwarded)
        self.emit(f"@!{self.names[condition]} bra {end}")
        self.copy(before.args, self.block(after))
        self.emit(f"bra {top}")
        self.place(end)

    def conditional(self, op: scf.IfOp) -> None:
        otherwise = self.new_label("else")
        self.emit(f"@!{self.names[op.cond]} bra {otherwise}")
        self.copy(op.results, self.block(op.true_region.block))
        if not op.false_region.blocks:
            self.place(otherwise)
            return
        end = self.new_label("join")
        self.emit(f"bra {end}")
        self.place(otherwise)
        self.copy(op.results, self.block(op.false_region.block))
        self.place(end)

    def wait(self, op: WaitOp) -> None:
        ready, top = self.names.fresh(1), self.new_label("wait")
        barrier, parity = self.names[op.barrier], self.names[op.parity]
        verb = "try" if "mbarrier.try_wait" in architecture_of(op).features else "test"
        attempt = f"mbarrier.{verb}_wait.parity.shared::cta.b64 {ready}, [{barrier}], {parity}"
        if op.error_word is None or op.code is None:
            self.place(top)
            self.emit(attempt, f"@!{ready} bra {top}")
            return
        deadline, now, end = self.names.fresh(64), self.names.fresh(64), self.new_label("ready")
        self.emit(f"mov.u64 {deadline}, %clock64", f"add.s64 {deadline}, {deadline}, {WATCHDOG_CYCLES}")
        self.place(top)
        self.emit(attempt, f"@{ready} bra {end}", f"mov.u64 {now}, %clock64")
        self.emit(f"setp.lt.u64 {ready}, {now}, {deadline}", f"@{ready} bra {top}")
        self.emit(
            f"st.global.b32 [{self.names[op.error_word]}+0], {op.code.value.data}", "fence.sc.sys", "trap"
        )
        self.place(end)

    def call_vprintf(self, op: PrintOp) -> None:
        symbol, data = f"{self.kernel.kernel_name}$text{len(self.strings)}", op.text.data.encode() + b"\0"
        self.strings.append(
            f".global .align 1 .b8 {symbol}[{len(data)}] = {{{', '.join(map(str, data))}}};\n"
        )
        self.printed_values = max(self.printed_values, len(op.values))
        self.emit(
            *(f"st.local.b64 [printed+{8 * i}], {self.names[value]}" for i, value in enumerate(op.values))
        )
        text, values, status = self.names.fresh(64), self.names.fresh(64), self.names.fresh(32)
        self.emit(f"cvta.global.u64 {text}, {symbol}", f"cvta.local.u64 {values}, printed")
        self.emit(f"call ({status}), vprintf, ({text}, {values})")
