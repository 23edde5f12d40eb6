"""The programs of tests/data/runtime/programs.mlir."""

import os
import subprocess
import textwrap
from pathlib import Path

import warploom as wl
from warploom.frontend.parallel import python_running

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data" / "runtime"


def compiled(entry):
    return wl.compile(DATA / "programs.mlir", entry=entry)


def anew(kernel):
    """The kernel without its programs, which may have been loaded on another test's fake GPU."""
    return wl.kernel(kernel.__wrapped__)


class Foreign:
    """An array of some other library, which speaks only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def in_a_process(script, folder, *arguments):
    """Run a script that may import these tests. What traps, forks or exits needs a process of its own."""
    (folder / "script.py").write_text(textwrap.dedent(script))
    command, environment = python_running("")
    environment["PYTHONPATH"] += os.pathsep + str(ROOT)
    command = [command[0], folder / "script.py", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
