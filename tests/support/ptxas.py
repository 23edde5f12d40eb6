"""Assembling PTX with NVIDIA's ptxas, which needs no GPU."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from warploom.explain.resources import find_ptxas


def assemble(ptx, cubin=None):
    """Fail on any error, spill or C75xx note (a serialised wgmma). Return each kernel's register count."""
    if find_ptxas() is None:
        pytest.skip("ptxas is neither installed (the nvidia-cuda-nvcc wheel) nor on PATH")
    arch = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx, encoding="ascii")
        command = [find_ptxas(), "-v", f"-arch={arch}", source, "-o", cubin or Path(folder, "kernel.cubin")]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    log = done.stdout + done.stderr
    assert done.returncode == 0, log
    assert "C75" not in log, log
    assert not re.search(r"[1-9]\d* bytes spill", log), log
    counts = re.findall(r"Compiling entry function '(\w+)'.*?Used (\d+) registers", log, re.DOTALL)
    return {name: int(count) for name, count in counts}
