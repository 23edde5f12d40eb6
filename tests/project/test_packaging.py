"""The distributions hold the whole package and nothing else, and work outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib import import_module
from pathlib import Path

import pytest

import warploom as wl

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = sorted(path.parent for path in ROOT.glob("[a-z]*/__init__.py"))
FILES = sorted({*ROOT.glob("*.py"), *ROOT.glob("*.pyi"), ROOT / "py.typed"} - {ROOT / "setup.py"})
SOURCES = [path.relative_to(ROOT) for folder in FOLDERS for path in sorted(folder.rglob("*.py"))]


def test_every_folder_of_source_is_a_package():
    assert [path for path in SOURCES if not (ROOT / path).with_name("__init__.py").exists()] == []


def test_every_entry_point_exists():
    groups = [PROJECT["project"]["scripts"], *PROJECT["project"]["entry-points"].values()]
    for target in (target for group in groups for target in group.values()):
        module, _, name = target.partition(":")
        try:
            assert hasattr(import_module(module), name)
        except ModuleNotFoundError as error:
            assert error.name == "torch"  # An optional extra.


def test_every_public_name_loads():
    assert sorted(wl.__all__) == sorted(wl._HOME)
    assert [name for name in wl.__all__ if not hasattr(wl, name)] == []
    assert wl.__version__ == PROJECT["project"]["version"]


def python(*arguments, cwd, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    pytest.importorskip("setuptools", "70.1")
    copy, site = tmp_path / "my-checkout", tmp_path / "site"
    ignored = shutil.ignore_patterns("__pycache__", "data")
    for folder in (*FOLDERS, ROOT / "tests", ROOT / "docs", ROOT / "examples"):
        shutil.copytree(folder, copy / folder.name, ignore=ignored)
    for file in (*FILES, ROOT / "pyproject.toml", ROOT / "setup.py", ROOT / "README.md"):
        shutil.copy(file, copy)
    python("-c", "from setuptools.build_meta import build_sdist; build_sdist('..')", cwd=copy)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path, filter="data")
    unpacked = tmp_path / f"warploom-{wl.__version__}"
    assert not {"tests", "docs", "examples"} & {path.name for path in unpacked.iterdir()}
    python("-c", "from setuptools.build_meta import build_wheel; build_wheel('..')", cwd=unpacked)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    installed = {
        path.relative_to(site / "warploom") for path in (site / "warploom").rglob("*") if path.is_file()
    }
    assert installed == {*SOURCES, *(file.relative_to(ROOT) for file in FILES)}

    shutil.copy(ROOT / "tests" / "data" / "corpus" / "saxpy_dyn_f32.mlir", tmp_path / "program.mlir")
    script = """if True:
        import warploom.kernels, xdsl.universe
        from warploom.tools.run import main
        print(warploom.__file__, "lower-to-ptx" in xdsl.universe.Universe.get_multiverse().all_passes)
        raise SystemExit(main(["program.mlir", "--device", "cpu", "--check"]))"""
    output = python("-c", script, cwd=tmp_path, path=site)
    assert f"{site / 'warploom' / '__init__.py'} True" in output
    assert "check passed" in output


def test_the_compiler_alone_imports_no_array_library(tmp_path):
    script = """if True:
        import sys, warploom
        assert "xdsl" not in sys.modules
        from warploom.tools.opt import main
        assert main([sys.argv[1], "-t", "ptx", "-p", "lower-to-ptx", "-o", "out.ptx"]) == 0
        print(sorted({"numpy", "ml_dtypes", "cupy", "torch"} & set(sys.modules)))"""
    program = ROOT / "tests" / "data" / "corpus" / "mlp_const_f16.mlir"
    assert python("-c", script, program, cwd=tmp_path, path=ROOT / "tests" / "checkout") == "[]\n"
