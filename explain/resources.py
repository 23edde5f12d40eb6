"""A kernel's register count, from ptxas, and its occupancy: how many of its blocks fit on one SM."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..dialects import ptx
from ..hardware.architectures import LANES, Architecture
from ..hardware.occupancy import Occupancy, occupancy

PTXAS_SECONDS = 60
REGISTER_STEP = 8
USUAL_REGISTERS = 128  # Assumed without ptxas.


class Assembly(NamedTuple):
    registers: int
    spilled_bytes: int
    notes: list[str]
    """The performance warnings from ptxas."""


@cache
def find_ptxas() -> str | None:
    """The ptxas of the nvidia-cuda-nvcc wheel, else the one on PATH, else None."""
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia.submodule_search_locations if nvidia else None) or ():
        for path in sorted(Path(folder).glob("*/bin/ptxas")):
            return str(path)
    return shutil.which("ptxas")


def assemble(text: str, target: Architecture) -> Assembly | None:
    """Run ptxas on a kernel. Return None if there is no ptxas that supports this target."""
    if (ptxas := find_ptxas()) is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(text, encoding="ascii")
        command = [ptxas, "-v", f"-arch={target.name}", "kernel.ptx", "-o", "kernel.cubin"]
        try:
            log = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, timeout=PTXAS_SECONDS
            ).stderr
        except (OSError, subprocess.TimeoutExpired):
            return None
    if not (used := re.search(r"Used (\d+) registers", log)):
        return None
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return Assembly(int(used[1]), spilled, re.findall(r"\(C75\d\d\) (.*)", log))


def occupancy_of(kernel: ptx.KernelOp, assembly: Assembly | None, target: Architecture) -> Occupancy:
    warps = kernel.thread_count // LANES
    most = target.registers_per_thread(warps)
    registers = assembly.registers if assembly else most if kernel.resident else min(most, USUAL_REGISTERS)
    return occupancy(target, warps, -(-registers // REGISTER_STEP) * REGISTER_STEP, kernel.shared_bytes)
