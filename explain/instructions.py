"""Classifies PTX instructions for the timing model, by the events they cause or the pipes they use."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from functools import cache

from ..hardware import latencies
from ..hardware.architectures import LANES
from ..interpreter.ptx.syntax import AddressOperand, ParsedKernel, Statement


class InstructionKind(Enum):
    """Each value is a pattern for the start of the opcode. The first match wins."""

    GLOBAL = r"(ld|st|atom|red)\.global"
    SHARED = r"(ld|st)(\.shared|matrix)"
    COPY = r"cp\.async\.c[ag]\."
    BOX_LOAD = r"cp\.async\.bulk\.tensor\..d\.shared"
    BOX_STORE = r"cp(\.reduce)?\.async\.bulk\.tensor"
    SEND = r"st\.async"
    TRY_CANCEL = r"clusterlaunchcontrol\.try_cancel"
    MMA = r"wgmma\.mma_async|tcgen05\.mma"
    COMMIT = r".*\.commit_group"
    DRAIN = r".*\.wait_(group|all)"
    ARRIVE_LATER = r"cp\.async\.mbarrier\.arrive\.noinc|tcgen05\.commit"
    INIT = r"mbarrier\.init"
    ARRIVE = r"mbarrier\.(arrive|expect_tx)"
    WAIT = r"mbarrier\.(try|test)_wait"
    SYNC = r"(bar|barrier)\.(sync|arrive)"
    CLUSTER_SYNC = r"barrier\.cluster\.wait"
    JUMP = r"bra|ret|exit"
    ARITHMETIC = r""


ACCESSES = (InstructionKind.GLOBAL, InstructionKind.SHARED, InstructionKind.COPY)
WAITS = (InstructionKind.WAIT, InstructionKind.DRAIN, InstructionKind.SYNC, InstructionKind.CLUSTER_SYNC)
PAIRED = ".cta_group::2"

_NO_RESULT = re.compile(r"bar|bra|call|pmevent|setmaxnreg|tcgen05\.dealloc|.*wait_group")
_READS_DATA = re.compile(r"ld\.(?!param)|ldmatrix|atom|wgmma|mma|tcgen05|movmatrix|clusterlaunchcontrol")
_FREE = re.compile(r"mov|ld\.param|cvta|cvt\.u(32|64)\.u(32|64)")  # ptxas renames or folds these.
_K_SIZES = {"tf32": 8, "f16": 16, "bf16": 16}  # The elements in 32 bytes of K. Other dtypes have 32.


@cache
def kind_of(opcode: str) -> InstructionKind:
    return next(kind for kind in InstructionKind if re.match(kind.value, opcode))


def unescaped(comment: str) -> str:
    """Decode a name or a location that the PTX printer escaped to ASCII in a comment."""
    return comment.encode().decode("unicode_escape")


def partners(source: ParsedKernel) -> int:
    """Return how many blocks share each MMA: two if one block issues them for a pair, and otherwise one."""
    return 2 if any(PAIRED in statement.opcode for statement in source.statements) else 1


def reads_data(statement: Statement) -> bool:
    """Whether the result depends on the contents of arrays, or on the clock."""
    return bool(_READS_DATA.match(statement.opcode)) or "%clock64" in statement.operands


def writes(statement: Statement) -> Sequence[str]:
    first = statement.operands[0] if statement.operands else ()
    if isinstance(first, AddressOperand) or _NO_RESULT.match(statement.opcode):
        return ()
    return first.split("|") if isinstance(first, str) else first


def reads(statement: Statement) -> list[str]:
    names = [statement.guard] if statement.guard else []
    for operand in statement.operands[bool(writes(statement)) :]:
        if isinstance(operand, AddressOperand):
            names += [operand.base, *operand.coordinates]
        else:
            names += [operand] if isinstance(operand, str) else operand
    return names


def access_bytes(statement: Statement) -> int:
    """Return the number of bytes that one lane accesses."""
    if "matrix" in statement.opcode:
        return 16
    if kind_of(statement.opcode) is InstructionKind.COPY:
        return int(str(statement.operands[2]))
    found = re.search(r"(?:\.v(\d))?\.[a-z]+(\d+)(?:x(2))?$", statement.opcode)
    assert found
    return int(found[1] or 1) * int(found[2]) // 8 * int(found[3] or 1)


def mma_work(opcode: str, rows: int, columns: int) -> Counter[str]:
    """Count an MMA: `tensor` is its FLOPs, and `tensor load` the 16-bit FLOPs that take as long."""
    k_size = next((k_size for name, k_size in _K_SIZES.items() if re.search(rf"[.:]{name}$", opcode)), 32)
    if stated := re.search(r"\.m\d+n\d+k(\d+)\.", opcode):
        k_size = int(stated[1])
    return Counter({"tensor": 2 * rows * columns * k_size, "tensor load": 2 * rows * columns * 16})


@cache
def work_of(opcode: str) -> Counter[str]:
    """Count one warp's `issue` slots, cycles on each pipe, and `float` operations off the tensor cores."""
    if _FREE.match(opcode):
        return Counter()
    work = Counter(issue=latencies.DIVISION_SLOTS if re.match(r"(div|rem)\.(rn|[su])", opcode) else 1)
    for pipe, (cycles, pattern) in latencies.PIPES.items():
        if re.match(pattern, opcode):
            work[pipe] = cycles
            break
    if opcode.startswith("mma."):
        work += mma_work(opcode, 16, 8)
    elif real := re.match(r"(?!cvt|setp|selp|ld|st|wgmma|tcgen05)(\w+)\..*f(16|32|64)(x2)?$", opcode):
        work["float"] = LANES * (2 if real[1] == "fma" else 1) * (2 if real[3] else 1)
    return work
