"""A compiled program as plain data: its parameters, its host plan and the text of its kernels.

Nothing here refers to the IR, so a plan is quick to store and to load, and stays valid when dialects change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Parameter(NamedTuple):
    name: str
    """What messages call it; empty if the source gave it no name."""
    format: str
    shape: tuple[int | None, ...] | None
    """None for a scalar. An extent of None takes any size."""
    written: bool


class KernelCode(NamedTuple):
    name: str
    ptx: str
    threads: int
    cluster: int
    shared_bytes: int
    parameter_bytes: Sequence[int]
    messages: Sequence[str]
    """What each value of the kernel's error word means, from 1 up."""
    fallback: int | None = None
    """The size of the clusters that may stand in for one of `cluster` blocks."""


class Step(NamedTuple):
    """One op of the host plan. Values are numbered; `schedule.py` gives each `op` its meaning."""

    op: str
    results: Sequence[int]
    operands: Sequence[int]
    details: dict[str, Any]
    regions: Sequence["Region"]


class Region(NamedTuple):
    arguments: Sequence[int]
    steps: Sequence[Step]
    results: Sequence[int]


class Plan(NamedTuple):
    name: str
    arch: str
    parameters: Sequence[Parameter]
    body: Region
    kernels: Sequence[KernelCode]
    constants: Sequence[bytes]
    ptx: str
    """All the kernels as one module."""
