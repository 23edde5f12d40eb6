"""Printing a kernel's statements as the text that the driver, ptxas and the simulator read.

Each instruction is one line. Structured control flow becomes labels and branches here, and the copies
that SSA implies become `mov`s where `registers.py` could not give both sides one name.
The text is pure ASCII, since ptxas refuses anything else even in a comment.
"""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from xdsl.dialects.builtin import FileLineColLoc, LocationAttr, ModuleOp

from ..dialects.levels import architecture_of
from ..dialects.ptx import KernelOp
from ..dialects.ptx.instructions import SHARED_ALIGNMENT, SHARED_MEMORY, Instruction
from ..dialects.ptx.ops import ADDRESS_BYTES, TENSOR_MAP_BYTES
from ..hardware.architectures import Architecture
from .registers import PREFIXES, RegisterNames
from .statements import (
    CONDITION,
    FOR,
    IF,
    PRINT,
    WAIT,
    WHILE,
    YIELD,
    Body,
    Register,
    Source,
    Statement,
    from_ops,
    within,
)
from .versions import oldest_version

WATCHDOG_CYCLES = 4_000_000_000  # About two seconds.

_LONG_LOOP = 48  # In a loop of this many instructions, the loop overhead is negligible.
_DECLARE_SHARED = f".extern .shared .align {SHARED_ALIGNMENT} .b8 {SHARED_MEMORY}[];\n"
_DECLARE_VPRINTF = ".extern .func (.param .b32 status) vprintf(.param .b64 text, .param .b64 values);\n"
_TYPES = {1: "pred", 16: "b16", 32: "b32", 64: "b64", 128: "b128"}


def print_kernel(kernel: KernelOp, *, annotated: bool = False) -> str:
    """A complete PTX module of one kernel.

    `annotated` adds comments with the names of buffers and roles and with source locations, which the
    checker's reports quote. Without them the text depends on nothing but what the kernel does.
    """
    return join_kernels([kernel_text(kernel, annotated=annotated)], architecture_of(kernel))


def print_module(module: ModuleOp, *, annotated: bool = False) -> str:
    """One PTX module with all the kernels of a program."""
    texts = [kernel_text(op, annotated=annotated) for op in module.ops if isinstance(op, KernelOp)]
    return join_kernels(texts, architecture_of(module))


class KernelText(NamedTuple):
    entry: str
    strings: Sequence[str]
    """The declarations of the format strings that the kernel prints."""
    version: str
    """The oldest version of PTX that accepts it."""


def kernel_text(kernel: KernelOp, body: Body | None = None, annotated: bool = False) -> KernelText:
    """`body` takes the place of the op's own."""
    return _KernelPrinter(kernel, body or from_ops(kernel.body.block), annotated).text()


def join_kernels(texts: Sequence[KernelText], target: Architecture) -> str:
    strings = [string for text in texts for string in text.strings]
    version = max([target.ptx, *(text.version for text in texts)])
    header = f".version {version}\n.target {target.name}\n.address_size 64\n\n"
    declarations = [_DECLARE_SHARED, _DECLARE_VPRINTF if strings else "", *strings]
    return "".join([header, *declarations, *(text.entry for text in texts)])


def kernel_in(module: str) -> KernelText:
    """The inverse of `join_kernels`, for a module of one kernel."""
    start = module.index("\n.visible .entry ")
    lines = module[:start].splitlines(keepends=True)
    return KernelText(module[start:], [x for x in lines if x.startswith(".global ")], lines[0].split()[1])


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


def _literal(slot: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if slot == "f":
        return f"0f{value % 2**32:08X}"
    if slot == "d":
        return f"0d{value % 2**64:016X}"
    return str(int(value)) if abs(value) < 1 << 20 else hex(value)


_LITERALS = {slot: lru_cache(4096)(partial(_literal, slot)) for slot in "fdr"}


def _is_one(value: Source) -> bool:
    opcode, sources = (isinstance(value, Register) and value.formula) or ("", ())
    return opcode.startswith("mov.") and list(sources) == [1]


def _stays_rolled(loop: Statement) -> bool:
    """Unrolling a long loop, or one that waits on barriers or issues wgmmas, costs registers and JIT time."""
    return any(
        position >= _LONG_LOOP or statement.form is WAIT or statement.form.opcode.startswith("wgmma")
        for position, statement in enumerate(within([loop]))
    )


@cache
def _template(form: Instruction) -> tuple[str, Any]:
    """A format for the text of its results and sources, and a function that gives the text of a literal.

    No instruction takes literals of two kinds.
    """
    operands = ", ".join(filter(None, (form.results_format, form.sources_format)))
    slot = next((slot for slot in "fd" if slot in form.sources), "r")
    return f"    {form.opcode} {operands}".rstrip() + ";", _LITERALS[slot]


class _KernelPrinter:
    def __init__(self, kernel: KernelOp, body: Body, annotated: bool) -> None:
        self.kernel, self.body, self.annotated = kernel, body, annotated
        self.target = architecture_of(kernel)
        self.names: Any = RegisterNames(body)
        self.lines: list[str] = []
        self.templates: dict[int, tuple[str, Any]] = {}
        """Those of the instructions that have been printed, by identity."""
        self.waits: list[str] = []
        self.strings: list[str] = []
        self.printed_values = 0
        self.labels = 0
        self.location: FileLineColLoc | None = None

    def text(self) -> KernelText:
        kernel = self.kernel
        self.block(self.body)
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
        entry = "\n".join([*head, "{", *(f"    {line}" for line in self.declarations()), *self.lines, "}\n"])
        samples = [*head, *(line for line, _ in self.templates.values()), *self.waits[:1]]
        return KernelText(entry, self.strings, oldest_version("\n".join(samples), self.target))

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

    def block(self, body: Body) -> Sequence[Source]:
        """Print a body's statements, and return what the last one passes on."""
        names, templates = self.names, self.templates
        for statement in body.statements:
            if self.annotated:
                self.locate(statement.location)
            if (template := templates.get(id(form := statement.form))) is None:
                if form is YIELD or form is CONDITION:
                    return statement.sources
                if compound := _COMPOUND.get(form.opcode):
                    compound(self, statement)
                    continue
                template = templates[id(form)] = _template(form)
            copies = statement.into and self.copy(statement.results, statement.into)
            if copies and form.opcode.startswith("wgmma"):
                self.emit("wgmma.fence.sync.aligned")  # The program's own fence came before these copies.
            (line, literal), texts = template, []
            for x in (*statement.results, *statement.sources):
                texts.append(names[x] if type(x) is Register else literal(x))
            line = line.format(*texts)
            self.lines.append(f"    @{names[statement.guard]}{line[3:]}" if statement.guard else line)
        return ()

    def locate(self, at: LocationAttr) -> None:
        if at is not self.location and isinstance(at, FileLineColLoc) and at != self.location:
            self.lines.append(f"    // at {_ascii(at.filename.data)}:{at.line.data}:{at.column.data}")
            self.location = at

    def copy(self, targets: Sequence[Register], sources: Sequence[Source]) -> bool:
        """Emit a parallel copy, first saving any source that is also a target. Return whether any moved."""
        names, moves = self.names, list[tuple[str, str, int]]()
        for x, y in zip(targets, sources):
            if (target := names[x]) != (source := names[y] if type(y) is Register else _literal("r", y)):
                moves.append((target, source, x.bits))
        if not moves:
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

    def for_loop(self, loop: Statement) -> None:
        (body,), (lower, upper, stride, *starts) = loop.bodies, loop.sources
        index, *carried = body.arguments
        bits, again = index.bits, self.names.fresh(1)
        i, stop, step = self.names[index], self.names[upper], self.names[stride]
        top, end = self.new_label("loop"), self.new_label("done")
        self.copy([index, *carried], [lower, *starts])
        self.emit(f"setp.lt.s{bits} {again}, {i}, {stop}", f"@!{again} bra {end}")
        self.place(top)
        if _stays_rolled(loop):
            self.emit('.pragma "nounroll"')
        self.copy(carried, self.block(body))
        advance = f"add.s{bits} {i}, {i}, {step}"
        if _is_one(stride):
            self.emit(advance, f"setp.lt.s{bits} {again}, {i}, {stop}")
        else:  # The last step may overflow, so compare it with what is left.
            left = self.names.fresh(bits)
            self.emit(f"sub.s{bits} {left}, {stop}, {i}", f"setp.gt.u{bits} {again}, {left}, {step}", advance)
        self.emit(f"@{again} bra {top}")
        self.place(end)

    def while_loop(self, loop: Statement) -> None:
        before, after = loop.bodies
        top, end = self.new_label("loop"), self.new_label("done")
        self.copy(before.arguments, loop.sources)
        self.place(top)
        condition, *forwarded = self.block(before)
        self.copy(after.arguments, forwarded)
        self.emit(f"@!{self.names[condition]} bra {end}")
        self.copy(before.arguments, self.block(after))
        self.emit(f"bra {top}")
        self.place(end)

    def conditional(self, branch: Statement) -> None:
        otherwise = self.new_label("else")
        self.emit(f"@!{self.names[branch.sources[0]]} bra {otherwise}")
        self.copy(branch.results, self.block(branch.bodies[0]))
        if len(branch.bodies) == 1:
            self.place(otherwise)
            return
        end = self.new_label("join")
        self.emit(f"bra {end}")
        self.place(otherwise)
        self.copy(branch.results, self.block(branch.bodies[1]))
        self.place(end)

    def wait(self, wait: Statement) -> None:
        ready, top = self.names.fresh(1), self.new_label("wait")
        barrier, parity = (self.names[x] for x in wait.sources[:2])
        verb = "try" if "mbarrier.try_wait" in self.target.features else "test"
        attempt = f"mbarrier.{verb}_wait.parity.shared::cta.b64 {ready}, [{barrier}], {parity}"
        self.waits.append(f"    {attempt};")
        if not (watchdog := wait.sources[2:]):
            self.place(top)
            self.emit(attempt, f"@!{ready} bra {top}")
            return
        deadline, now, end = self.names.fresh(64), self.names.fresh(64), self.new_label("ready")
        self.emit(f"mov.u64 {deadline}, %clock64", f"add.s64 {deadline}, {deadline}, {WATCHDOG_CYCLES}")
        self.place(top)
        self.emit(attempt, f"@{ready} bra {end}", f"mov.u64 {now}, %clock64")
        self.emit(f"setp.lt.u64 {ready}, {now}, {deadline}", f"@{ready} bra {top}")
        self.emit(f"st.global.b32 [{self.names[watchdog[0]]}+0], {watchdog[1]}", "fence.sc.sys", "trap")
        self.place(end)

    def call_vprintf(self, call: Statement) -> None:
        format, *printed = call.sources
        symbol, data = f"{self.kernel.kernel_name}$text{len(self.strings)}", str(format).encode() + b"\0"
        self.strings.append(
            f".global .align 1 .b8 {symbol}[{len(data)}] = {{{', '.join(map(str, data))}}};\n"
        )
        self.printed_values = max(self.printed_values, len(printed))
        self.emit(
            *(f"st.local.b64 [printed+{8 * i}], {self.names[value]}" for i, value in enumerate(printed))
        )
        text, values, status = self.names.fresh(64), self.names.fresh(64), self.names.fresh(32)
        self.emit(f"cvta.global.u64 {text}, {symbol}", f"cvta.local.u64 {values}, printed")
        self.emit(f"call ({status}), vprintf, ({text}, {values})")


_COMPOUND = {
    FOR.opcode: _KernelPrinter.for_loop,
    WHILE.opcode: _KernelPrinter.while_loop,
    IF.opcode: _KernelPrinter.conditional,
    WAIT.opcode: _KernelPrinter.wait,
    PRINT.opcode: _KernelPrinter.call_vprintf,
}
