"""Runs every lit file's RUN lines in this process: lit itself would start Python twice for each.

A RUN line is a pipeline of `warploom-opt`, `warploom-run` and `filecheck`. A command may start with
`not` and end with `2>&1`, and may use lit's `%s`, `%S` and `%t`.
"""

import itertools
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.commands import command

HERE = Path(__file__).parent
CASES = sorted(HERE.rglob("*.mlir"))


def run_lines(case):
    lines = "\n".join(re.findall(r"RUN: *(.*)", case.read_text(encoding="utf-8")))
    return lines.replace("\\\n", " ").splitlines()


def run_pipeline(words):
    piped = ""
    for is_bar, group in itertools.groupby(words, lambda word: word == "|"):
        if is_bar:
            continue
        stage = list(group)
        must_fail, merged = stage[0] == "not", stage[-1] == "2>&1"
        outcome = command(*stage[must_fail : len(stage) - merged], stdin=piped)
        if (outcome.status != 0) != must_fail:
            report = f"{shlex.join(stage)}\nexited with {outcome.status}:\n{outcome.stdout}{outcome.stderr}"
            pytest.fail(report + (f"\nIts input was:\n{piped}" if piped else ""), pytrace=False)
        piped = outcome.stdout + outcome.stderr * merged


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.relative_to(HERE).as_posix())
def test_lit_file(case, tmp_path):
    paths = {"%s": case, "%S": case.parent, "%t": tmp_path / "scratch"}
    lines = run_lines(case)
    assert lines, "a lit file needs a RUN line"
    for line in lines:
        run_pipeline([re.sub("%[sSt]", lambda name: str(paths[name[0]]), word) for word in shlex.split(line)])


def test_lit_itself_runs_a_file(tmp_path):
    lit = [sys.executable, "-c", "from lit.main import main; main()", "-v", f"-Dout={tmp_path}"]
    result = subprocess.run([*lit, HERE / "upstream" / "constants.mlir"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
