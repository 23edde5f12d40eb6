"""The repository's root is the package. That must not confuse a Python that is started there."""

import subprocess
import sys
from pathlib import Path

import pytest

import warploom as wl

ROOT = Path(__file__).resolve().parents[2]


def output_of(script, cwd):
    return subprocess.check_output([sys.executable, "-c", script], cwd=cwd, text=True).strip()


def test_the_tests_and_their_subprocesses_import_this_checkout(tmp_path):
    assert Path(wl.__file__).resolve() == ROOT / "__init__.py"
    assert output_of("import warploom; print(warploom.__file__)", tmp_path) == str(ROOT / "__init__.py")


def test_the_root_does_not_hide_another_package_named_kernels(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "__init__.py").write_text("OWNER = 'another project'")
    script = f"import sys; sys.path.insert(1, {str(tmp_path)!r}); import kernels; print(kernels.OWNER)"
    assert output_of(script, ROOT) == "another project"


@pytest.mark.parametrize(
    "statement",
    [
        "import warploom as wl; attention = wl.kernels.attention",
        "from warploom.kernels import attention",
        "import warploom.kernels.attention; attention = warploom.kernels.attention",
    ],
)
def test_every_form_of_import_gives_the_kernel_library(statement):
    script = f"{statement}; from warploom import kernel_library; print(attention is kernel_library.attention)"
    assert output_of(script, ROOT) == "True"
