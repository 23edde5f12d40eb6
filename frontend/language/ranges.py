"""The run-time ranges and grids that a `for` statement can loop over, and a block's position in its grid."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from ...dialects.tile.kernel import OVERRIDES
from . import shapes
from .checks import require
from .functions import cdiv
from .tiles import Tile, apply, as_index, wrap
from .trace import GridAxis, UnlocatedError, builder, current


@dataclass(frozen=True, eq=False)
class RunTimeRange:
    """A `range` with a bound that is known only at run time."""

    start: Any
    stop: Any
    step: Any

    @property
    def trips(self) -> Any:
        trips = apply("max", cdiv(self.stop - self.start, self.step), 0)
        return apply("select", self.step == 0, 0, trips) if isinstance(self.step, Tile) else trips

    def __reversed__(self) -> "RunTimeRange":
        return RunTimeRange(self.start + (self.trips - 1) * self.step, self.start - self.step, -self.step)

    def __iter__(self) -> NoReturn:
        raise UnlocatedError("a range with run-time bounds can be used only directly in a `for` statement")


def make_range(*bounds: Any) -> range | RunTimeRange:
    """Python's `range`, for run-time bounds too."""
    if not any(isinstance(bound, Tile) for bound in bounds) or len(bounds) > 3:
        return range(*bounds)
    numbers = [wrap(as_index(bound, "a bound of a range")) for bound in bounds]
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    require(step != 0, "the step of a range cannot be 0")
    return RunTimeRange(start, stop, step)


def static_range(*bounds: int) -> tuple[int, ...]:
    """A `range` that is always unrolled, so that its counter is known when compiling."""
    return tuple(range(*(shapes.fixed(bound, "a bound of wl.static_range") for bound in bounds)))


@dataclass(frozen=True, eq=False)
class Grid:
    extents: tuple[Any, ...]
    steps: tuple[Any, ...]
    overrides: dict[str, int | None]

    def __iter__(self) -> Iterator[Any]:
        raise UnlocatedError("wl.grid can be used only directly in a `for` statement")


def grid(*extents: Any, step: Any = 1, **overrides: int | None) -> Grid:
    """Return the coordinates from 0 up to `extents`, in steps of `step`, for a `for` loop.

    The loop becomes a kernel launch, and each iteration is an independent work tile. `warps`, `stages`,
    `cluster`, `blocks` and `split` override the compiler's choices for this launch only.
    """
    if current().axes is not None:
        raise UnlocatedError(
            "this code already runs once for each block; give one wl.grid all the axes, "
            "loop with range, and launch a kernel that has a wl.grid without [grid]"
        )
    for name, value in overrides.items():
        if name not in OVERRIDES:
            raise UnlocatedError(f"wl.grid has no option `{name}`; it takes step, {', '.join(OVERRIDES)}")
        if value is not None and shapes.fixed(value, name) < 1:
            raise UnlocatedError(f"{name} is {value}; give a whole number of at least 1")
    sizes = shapes.spread(extents)
    steps = tuple(step) if isinstance(step, tuple | list) else (step,) * len(sizes)
    if len(steps) != len(sizes):
        raise UnlocatedError(
            f"this grid has {len(sizes)} axes but {len(steps)} steps; give one step for each axis"
        )
    steps = tuple(wrap(as_index(x, "a grid's step")) for x in steps)
    for x in steps:
        require(x > 0, "a grid's steps must be positive")
    return Grid(sizes, steps, overrides)


def _axis(axis: int) -> GridAxis | None:
    if (axes := current().axes) is None:
        raise UnlocatedError(
            "there is no block here; launch the kernel as kernel[grid](...), or loop over wl.grid"
        )
    if (number := shapes.fixed(axis, "an axis")) < 0:
        raise UnlocatedError(f"there is no axis {number} of a grid; they count from 0")
    return axes[number] if number < len(axes) else None


def program_id(axis: int = 0) -> Any:
    """Return this block's index along an axis of the grid."""
    found = _axis(axis)
    return 0 if found is None else wrap(builder().apply("floordiv", found.coordinate, found.step))


def num_programs(axis: int = 0) -> Any:
    """Return the number of blocks along an axis of the grid."""
    found = _axis(axis)
    return 1 if found is None else cdiv(wrap(found.extent), wrap(found.step))
