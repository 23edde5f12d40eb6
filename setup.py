"""Finds the packages. The root folder is `warploom` itself, a layout that pyproject.toml cannot search."""

from setuptools import find_packages, setup

setup(
    packages=["warploom", *(f"warploom.{name}" for name in find_packages())],
    script_name="setup.py",  # Keeps this file out of the wheel.
)
