"""warploom-opt's command line. What its passes do is tested in tests/lit."""

import os
from pathlib import Path

import pytest

from warploom.tools import opt

from ..support import corpus
from ..support.commands import command

MATMUL = corpus.path_of("matmul_f16")


def refusal(*arguments, stdin=""):
    status, stdout, stderr = command("warploom-opt", *arguments, stdin=stdin)
    assert status != 0 and stdout == "" and "Traceback" not in stderr
    assert stderr.startswith("warploom-opt: error: ") and stderr.count("\n") == 1
    return stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.mlir"], "missing.mlir: cannot read the file"),
        ([MATMUL, "-p", "lower-to-tiel"], "did you mean lower-to-tile?"),
        ([MATMUL, "-p", "lower-to-tile{"], "cannot parse the pipeline"),
        ([MATMUL, "-p", "lower-to-tile{colour=red}"], "bad option for lower-to-tile"),
        ([MATMUL, "-p", "lower-to-tile{stages=many}"], "bad option for lower-to-tile"),
        ([MATMUL, "-p", "lower-to-ptx{arch=sm_12}"], "sm_12"),
        ([MATMUL, "-p", "lower-to-ptx{tile=128,128}"], "three positive extents"),
        ([MATMUL, "-t", "sass"], "invalid choice: 'sass'"),
        ([MATMUL, "-o", "no/such/folder.mlir"], "no/such/folder.mlir: cannot write the file"),
    ],
)
def test_a_refusal_is_one_line(arguments, message):
    assert message in refusal(*arguments)


def test_how_a_file_was_saved_does_not_change_its_kernel(tmp_path):
    text = "\ufeff// größe\n" + MATMUL.read_text().replace("%arg0", "%行列").replace("  ", "\t")
    (path := tmp_path / "größe.mlir").write_bytes(text.replace("\n", "\r\n").encode())
    ptx = command("warploom-opt", MATMUL, "-p", "lower-to-ptx", "-t", "ptx").stdout
    assert ".entry" in ptx
    assert command("warploom-opt", path, "-t", "ptx").stdout == ptx


def test_layouts_print_as_aliases_that_read_back():
    text = command("warploom-opt", MATMUL, "-p", "lower-to-async").stdout
    head, _, body = text.partition("builtin.module")
    assert head.startswith("#layout0 = #tile.layout<") and "#tile.layout" not in body
    assert command("warploom-opt", stdin=text).stdout == text


def test_the_output_replaces_a_file_through_its_link_and_keeps_its_mode(tmp_path):
    (target := tmp_path / "target").write_text("old")
    target.chmod(0o640)
    (link := tmp_path / "link").symlink_to(target)
    assert command("warploom-opt", MATMUL, "-o", link) == (0, "", "")
    assert link.is_symlink() and "linalg.matmul" in target.read_text()
    assert target.stat().st_mode & 0o777 == 0o640


def test_a_failure_leaves_the_old_output(tmp_path, monkeypatch):
    (output := tmp_path / "out.mlir").write_text("old")
    refusal("--split-input-file", "-o", output, stdin=f"{MATMUL.read_text()}\n// -----\n// empty")

    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert "No space left" in refusal(MATMUL, "-o", output)
    assert os.listdir(tmp_path) == ["out.mlir"] and output.read_text() == "old"


def test_a_bug_of_ours_is_one_line_too(monkeypatch):
    monkeypatch.delenv("WARPLOOM_TRACEBACK", raising=False)
    monkeypatch.setattr(opt, "write", lambda *_: {}["key"])
    assert "internal error: KeyError" in refusal(MATMUL)


def test_xdsl_opts_other_flags():
    generic = command("warploom-opt", MATMUL, "--print-op-generic", "--print-no-properties").stdout
    assert "<{" not in generic
    assert command("warploom-opt", "--no-implicit-module", stdin=generic) == command("warploom-opt", MATMUL)
    assert command("warploom-opt", "--no-implicit-module", stdin="func.func private @f()").status == 1
    assert "\x1b[" in command("warploom-opt", MATMUL, "--syntax-highlight").stdout


def test_reports_between_passes():
    stdout = command(
        "warploom-opt", MATMUL, "-p", "cse,lower-to-tile", "--print-between-passes", "--time-passes"
    ).stdout
    assert stdout.index("Pass cse took") < stdout.index("IR after cse:") < stdout.index("tile.grid")
    assert "lower-to-async" in command("warploom-opt", "--list-passes").stdout
