"""Records the real timeline by reading clocks inside the kernels, and returns a Perfetto trace.

A copy of each kernel's PTX gets a *stamp* before and after every wait, and wherever it starts an MMA or a TMA
copy. At a stamp, lane 0 stores the clock and the stamp's number in its warp's log. The program's own kernels
are unchanged, so profiling costs nothing when it is off. Only the first few blocks are recorded.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..dialects import ptx
from ..hardware.architectures import LANES
from ..hardware.latencies import CLOCK
from ..interpreter.ptx.syntax import parse
from ..lowering.printer import print_kernel
from ..runtime.arguments import check
from ..runtime.device import synchronize
from ..runtime.driver import import_cupy
from ..runtime.launcher import Launcher
from ..runtime.plan import CompiledPlan
from .instructions import WAITS, InstructionKind, kind_of, unescaped
from .timeline import WAITING_FOR, by_prefix

RECORDED_BLOCKS = 2
LOG_ENTRIES = 4096  # Per warp. An entry is a 32-bit time and a stamp's number. Later stamps are dropped.
ENTRY_BYTES = 8
# The first two entries hold the start and the end, each in SM cycles and in nanoseconds.
HEADER_ENTRIES = 2
CALIBRATION_NANOSECONDS = 20_000  # The global timer is too coarse to calibrate the clock over a shorter time.

_STARTS = {
    InstructionKind.BOX_LOAD: "TMA load",
    InstructionKind.BOX_STORE: "TMA store",
    InstructionKind.COMMIT: "commit",
}


class Stamp(NamedTuple):
    name: str
    location: str | None
    phase: str
    """Perfetto's phase: B begins a slice, E ends it, and i is an instant."""


class Instrumented(NamedTuple):
    text: str
    stamps: list[Stamp]
    roles: dict[int, str]


def _times(entry: int) -> str:
    return (
        "mov.u32 %stamp_time, %clock; mov.u32 %stamp_word, %globaltimer_lo; "
        f"@%stamping st.global.v2.b32 [%stamp_log+{entry * ENTRY_BYTES}], {{%stamp_time, %stamp_word}};"
    )


def _prologue(address: int, warps: int) -> str:
    return f"""
    .reg .pred %stamping, %stamp_fits;
    .reg .b32 %stamp_time, %stamp_word, %stamp_count;
    .reg .b64 %stamp_log, %stamp_at;
    mov.u32 %stamp_word, %laneid; setp.eq.u32 %stamping, %stamp_word, 0;
    mov.u32 %stamp_word, %ctaid.x; setp.lt.and.u32 %stamping, %stamp_word, {RECORDED_BLOCKS}, %stamping;
    mov.u32 %stamp_time, %tid.x; shr.u32 %stamp_time, %stamp_time, {LANES.bit_length() - 1};
    mad.lo.u32 %stamp_word, %stamp_word, {warps}, %stamp_time;
    mad.wide.u32 %stamp_log, %stamp_word, {LOG_ENTRIES * ENTRY_BYTES}, {address};
    selp.u32 %stamp_count, {HEADER_ENTRIES}, {LOG_ENTRIES}, %stamping;
    {_times(0)}"""


def _stamp(number: int) -> str:
    return (
        f"mov.u32 %stamp_time, %clock; mov.u32 %stamp_word, {number}; "
        f"setp.lt.u32 %stamp_fits, %stamp_count, {LOG_ENTRIES}; "
        f"mad.wide.u32 %stamp_at, %stamp_count, {ENTRY_BYTES}, %stamp_log; "
        "@%stamp_fits st.global.v2.b32 [%stamp_at], {%stamp_time, %stamp_word}; "
        "@%stamp_fits add.u32 %stamp_count, %stamp_count, 1;"
    )


def instrument(text: str, address: int) -> Instrumented:
    """Add stamps to one kernel's annotated PTX. The logs are at `address`, by block and then by warp."""
    source, lines, stamps = parse(text), ["", *text.split("\n")], list[Stamp]()

    def stamp(*fields: Any) -> str:
        stamps.append(Stamp(*fields))
        return _stamp(len(stamps))

    for statement in source.statements:
        kind, first, last = kind_of(statement.opcode), statement.line, statement.line
        location = statement.location and unescaped(statement.location)
        if kind is InstructionKind.WAIT:  # A loop, from the label before it to the branch back there.
            first -= 1
            back = f"bra {lines[first].rstrip(':')};"
            last = next(n for n in range(last, len(lines)) if back in lines[n])
            last += 4 * ("st.global" in lines[last + 1] and "trap" in lines[last + 3])  # Past a watchdog.
        if kind in WAITS and ".arrive" not in statement.opcode:
            name = f"wait for {by_prefix(WAITING_FOR, statement.opcode)}"
            lines[first] = f"{stamp(name, location, 'B')}\n{lines[first]}"
            lines[last] += f"\n{stamp(name, location, 'E')}"
        elif kind in _STARTS:
            name = "MMAs issued" if statement.opcode.startswith("wgmma") else _STARTS[kind]
            lines[last] += f"\n{stamp(name, location, 'i')}"
        elif statement.opcode == "ret":
            lines[first] = f"{_times(1)}\n{lines[first]}"
    start = source.statements[0].line
    lines[start] = f"{_prologue(address, source.directives['reqntid'] // LANES)}\n{lines[start]}"
    return Instrumented("\n".join(lines[1:]), stamps, source.roles)


def events(
    name: str, kernel: Instrumented, logs: np.ndarray, origin: int, process: int
) -> Iterator[dict[str, Any]]:
    """`logs` is `uint32[block, warp, entry, 2]`, and `origin` the global timer's value at time 0."""
    for block, warps in enumerate(logs):
        if not warps[:, 0].any():
            continue
        cycles, nanoseconds = (warps[:, 1] - warps[:, 0]).max(axis=0).tolist()
        rate = cycles / nanoseconds * 1e3 if nanoseconds >= CALIBRATION_NANOSECONDS else CLOCK / 1e6
        zero, began = warps[0, 0, :1], (int(warps[0, 0, 1]) - origin) % 2**32 / 1e3
        yield {
            "ph": "M",
            "name": "process_name",
            "pid": process + block,
            "args": {"name": f"{name}, block {block}"},
        }
        for number, log in enumerate(warps):
            times = (began + (log[:, 0] - zero).view(np.int32) / rate).tolist()
            role, place = unescaped(kernel.roles.get(number, "")), {"pid": process + block, "tid": number + 1}
            yield {
                "ph": "M",
                "name": "thread_name",
                **place,
                "args": {"name": f"{role} warp {number}".lstrip()},
            }
            yield {"ph": "X", "name": role or name, **place, "ts": times[0], "dur": times[1] - times[0]}
            start = 0.0
            for time, code in zip(times[HEADER_ENTRIES:], log[HEADER_ENTRIES:, 1].tolist()):
                if not code:
                    break
                stamp = kernel.stamps[code - 1]
                event = {"name": stamp.name, **place, "args": {"at": stamp.location}}
                if stamp.phase == "B":
                    start = time
                elif stamp.phase == "E":
                    yield {"ph": "X", "ts": start, "dur": time - start, **event}
                else:
                    yield {"ph": "i", "ts": time, "s": "t", **event}


def record(plan: CompiledPlan, module: ModuleOp, arguments: Sequence[Any]) -> dict[str, Any]:
    """Profile the second of two runs, when the caches are warm. Only each kernel's last launch is kept."""
    cupy, ops = import_cupy(), {op.kernel_name: op for op in module.ops if isinstance(op, ptx.KernelOp)}
    logs = [
        cupy.zeros((RECORDED_BLOCKS, x.threads // LANES, LOG_ENTRIES, 2), np.uint32) for x in plan.kernels
    ]
    kernels = [
        instrument(print_kernel(ops[code.name], annotated=True), log.data.ptr)
        for code, log in zip(plan.kernels, logs)
    ]
    stamped = plan._replace(kernels=[code._replace(ptx=x.text) for code, x in zip(plan.kernels, kernels)])
    call = Launcher(stamped).bind(check(stamped, arguments))
    for _ in range(2):
        for log in logs:
            log.fill(0)
        synchronize()
        call()
        synchronize()
    recorded = [log.get() for log in logs]
    starts = np.array([log[:, 0, 0, 1] for log in recorded], np.uint32).ravel()
    starts = starts[starts != 0]
    origin = int(starts[(starts - starts[0]).view(np.int32).argmin()]) if len(starts) else 0
    trace = [
        event
        for number, (code, kernel, log) in enumerate(zip(plan.kernels, kernels, recorded))
        for event in events(code.name, kernel, log, origin, 1 + number * RECORDED_BLOCKS)
    ]
    return {"traceEvents": trace, "displayTimeUnit": "ns"}
