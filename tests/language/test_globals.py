"""A kernel is compiled again when anything that it has read from outside changes."""

import importlib
import os
import sys

import numpy as np
import pytest

import warploom as wl


class Setting:
    value = 1

    def __mul__(self, other):
        return self.value * other

    def __bool__(self):
        return self.value == 1

    def __iter__(self):
        return iter([self.value])


@pytest.mark.parametrize(
    "read",
    [
        lambda setting: setting * 1,
        lambda setting: 1 if setting else 5,
        lambda setting: max(*setting, 0),
        lambda setting: getattr(setting, "value", 0),
        lambda setting: vars(setting)["value"],
        lambda _: int(os.getenv("A_KERNELS_SETTING")),
    ],
)
def test_a_change_is_seen_however_python_reads_it(read, monkeypatch):
    setting = Setting()

    @wl.kernel
    def kernel(x):
        x[0] *= read(setting)

    x = np.full(1, 2.0)
    for setting.value in (1, 5):
        monkeypatch.setenv("A_KERNELS_SETTING", str(setting.value))
        kernel(x)
    assert x[0] == 10


def test_a_change_to_a_global_tensor_is_seen():
    factor = pytest.importorskip("torch").tensor(2.0)

    @wl.kernel
    def kernel(x):
        x[0] *= factor.item()

    kernel(x := np.ones(1))
    factor.add_(3)
    kernel(x)
    assert x[0] == 10


PACKAGE = """
import settings_of_scaling
FACTOR = 2

def plain():
    return FACTOR

def left_to_python():
    try:
        return FACTOR
    finally:
        pass

def imported_by_python():
    try:
        from settings_of_scaling import FACTOR
    finally:
        pass
    return FACTOR

def imported():
    from settings_of_scaling import FACTOR
    return FACTOR

class Scaler:
    FACTOR = 2
    factor = property(lambda self: FACTOR)

def of_a_class():
    return Scaler().FACTOR

def of_a_property():
    return Scaler().factor
"""


@pytest.mark.parametrize(
    "name", ["plain", "left_to_python", "imported_by_python", "imported", "of_a_class", "of_a_property"]
)
def test_a_changed_global_is_seen_in_an_installed_package(name, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "scaling_package.py").write_text(PACKAGE)
    (folder / "settings_of_scaling.py").write_text("FACTOR = 2")
    monkeypatch.syspath_prepend(folder)
    package = importlib.import_module("scaling_package")
    factor = getattr(package, name)

    @wl.kernel
    def kernel(x):
        x[0] *= factor()

    try:
        kernel(x := np.ones(1))
        package.FACTOR = package.Scaler.FACTOR = package.settings_of_scaling.FACTOR = 5
        kernel(x)
    finally:
        del sys.modules["scaling_package"], sys.modules["settings_of_scaling"]
    assert x[0] == 10
