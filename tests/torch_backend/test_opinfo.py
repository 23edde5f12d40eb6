"""PyTorch's OpInfo samples give eager's results.

They run in a process of their own, since importing PyTorch's test library changes its global settings.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

HERE = Path(__file__).parent


def sweep(*arguments):
    command = [sys.executable, HERE / "opinfo.py", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return int(re.search(r"(\d+) of \d+ ops compile whole", done.stdout)[1])


def test_a_slice():
    assert sweep("--slice", 12, "--first", 2, "--variants", "f32", "bf16", "dynamic", "f32-gradients") >= 6


@pytest.mark.gpu
def test_a_slice_on_a_gpu():
    """All the samples take hours of processor time. `opinfo.py` says how to run them."""
    assert sweep("--device", "cuda", "--slice", 24, "--first", 2, "--seed", 1) >= 12
