"""A compiled program as plain data: its parameters, its host plan and the text of its kernels.

Nothing here refers to the IR, so a plan is quick to store and to load, and stays valid when dialects change.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol


class Parameter(NamedTuple):
    name: str
    """The name used in messages. It is empty if the source has none."""
    format: str
    shape: tuple[int | None, ...] | None
    """The shape, or None for a scalar. An extent of None accepts any size."""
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
    """The smaller cluster size that the GPU may use when `cluster` blocks do not fit."""

    @property
    def traps(self) -> bool:
        """Whether any of its checks stops the GPU."""
        return " trap;" in self.ptx


class PlanStep(NamedTuple):
    """One op of the host plan. Values are numbered; `schedule.py` gives each `op` its meaning."""

    op: str
    results: Sequence[int]
    operands: Sequence[int]
    details: dict[str, Any]
    regions: Sequence["PlanRegion"]


class PlanRegion(NamedTuple):
    arguments: Sequence[int]
    steps: Sequence[PlanStep]
    results: Sequence[int]


def steps_in(region: PlanRegion) -> Iterator[PlanStep]:
    for step in region.steps:
        yield step
        for inner in step.regions:
            yield from steps_in(inner)


Variant = tuple[int, ...]
"""A part of a plan that is compiled apart. `(n,)` is the n-th kernel of the `tile` level, with its fast
variants. `(n, k)` is its k-th variant for any strides, and `(n, FAST)` marks the fast ones, which are never
missing.
"""
FAST = -1


class VariantCompiler(Protocol):
    """Compiles a plan's kernels when they are first needed."""

    def including(self, wanted: Collection[Variant]) -> "CompiledPlan":
        """Return a plan that holds these variants, and all those that were compiled before."""
        ...

    def whole(self) -> "CompiledPlan": ...


class CompiledPlan(NamedTuple):
    name: str
    arch: str
    parameters: Sequence[Parameter]
    body: PlanRegion
    kernels: Sequence[KernelCode]
    constants: Sequence[bytes]
    ptx: str
    """All the kernels as one module. It is empty until the plan is whole."""
    variants: VariantCompiler | None = None
    """Set if the plan may lack kernels. A `variant` step then marks the place of each."""

    def whole(self) -> "CompiledPlan":
        """Return the plan with all its kernels, and compile those that no call has needed yet."""
        return self.variants.whole() if self.variants else self
