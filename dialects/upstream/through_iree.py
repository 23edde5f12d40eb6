"""Lowers StableHLO and TOSA to linalg with IREE's compiler package, which is the extra `stablehlo`.

IREE runs in a process of its own. Some programs crash it, and it brings an LLVM, as do JAX and Triton.
"""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xdsl.context import Context

from ...errors import CompileError
from .foreign import REFUSED

UNNAMED = "-"  # The file in IREE's locations of ops that have no `loc(...)`.
SIGNED_TYPE = "iree.abi.encoding"  # On an argument or a result that IREE has made signless: its true type.
_SEE = "docs/mlir.md lists what stays out, and the ways round it"


def _cited(place: list[Any] | None, name: str, first_line: int) -> str:
    if place is None:
        return name
    file, line, column = place
    return f"{name}:{line + first_line - 1}:{column}" if file == UNNAMED else f"{file}:{line}:{column}"


def _remedy(program: bytes) -> str:
    is_symbolic = re.search(rb"tensor<[\dx]*\?", program)
    return f"try concrete shapes in place of `?`; {_SEE}" if is_symbolic else _SEE


def _ask(task: str, program: bytes, what: str, name: str, first_line: int = 1) -> dict[str, Any]:
    if find_spec("iree") is None or find_spec("iree.compiler") is None:
        raise CompileError(
            f"{name}: reading {what} needs the extra `stablehlo`; install it with "
            "`pip install 'warploom[stablehlo]'`"
        )
    script = str(Path(__file__).with_name("iree_process.py"))
    child = subprocess.run(
        [sys.executable, "-P", script, task, json.dumps(REFUSED)],
        input=program,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    if child.returncode:
        last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last[:300] or f"status {child.returncode}"
        raise CompileError(f"{name}: IREE crashed while reading this {what} ({cause}); {_remedy(program)}")
    answer = json.loads(child.stdout)
    if "unlowered" in answer:
        answer["error"] = f"IREE cannot lower this {answer['unlowered']}; {_remedy(program)}"
    if "error" in answer:
        raise CompileError(f"{_cited(answer['place'], name, first_line)}: {answer['error']}")
    return answer


def as_text(bytecode: bytes, name: str) -> str:
    return _ask("print", bytecode, "MLIR bytecode", name)["text"]


def lower(text: str, dialect: str, name: str, first_line: int, known: Context) -> str:
    """The same program in ops that are `known`, each with its location."""
    task, what = ("tosa", "TOSA") if dialect == "tosa" else ("stablehlo", "StableHLO")
    answer = _ask(task, text.encode(errors="replace"), what, name, first_line)
    for op, place in answer["ops"].items():
        if known.get_optional_op(op) is None:
            raise CompileError(
                f"{_cited(place, name, first_line)}: this op needs {op}, which is not supported; {_SEE}"
            )
    return answer["text"]
