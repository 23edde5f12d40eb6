"""The options that a caller can give to the compiler."""

from dataclasses import dataclass
from numbers import Integral

from ..errors import CompileError
from ..hardware.architectures import DEFAULT_ARCHITECTURE, MAX_WARPS, architecture
from ..hardware.tile_selection import MAX_SPLIT


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def are_extents(tile: object, lengths: tuple[int, ...] = (3,)) -> bool:
    return isinstance(tile, tuple | list) and len(tile) in lengths and all(map(_is_count, tile))


@dataclass(frozen=True)
class Options:
    """An option that is None leaves the choice to the module, or else to the compiler."""

    arch: str | None = None
    tile: tuple[int, ...] | None = None
    """The (M, N, K) of one block's tile in the matmuls of a graph."""
    stages: int | None = None
    """The number of stages in a kernel's ring buffers."""
    cluster: int | None = None
    blocks: int | None = None
    """The most blocks that a kernel may launch."""
    warps: int | None = None
    """The number of warps in a block that compute, not counting those that only load."""
    tf32: bool = False
    exact: bool = False
    watchdog: bool = False
    entry: str | None = None
    split: int | None = None
    """The split-K factor: how many blocks share the K loop of each work tile."""
    trap: bool = True
    """Whether a failed check stops the GPU. If not, the failure is reported and its block stops writing."""
    candidate: int | None = None
    """The runner-up that each kernel of a graph uses instead of its best schedule, if one is close."""
    autotune: bool = False
    """Whether a graph's first call on a GPU times the first few candidates, and keeps the fastest."""
    merge: bool | None = None
    """Whether to merge all the kernels into one. None leaves it to the cost model."""

    @property
    def overrides_kernels(self) -> bool:
        """Whether any option makes or times a choice that is meant for separate kernels."""
        choices = self.tile, self.stages, self.cluster, self.blocks, self.warps, self.split, self.candidate
        return self.autotune or any(x is not None for x in choices)

    def __post_init__(self) -> None:
        target = architecture(DEFAULT_ARCHITECTURE if self.arch is None else self.arch)
        if self.tile is not None:
            if not are_extents(self.tile):
                raise CompileError(
                    f"tile is {self.tile!r}; give three positive extents M, N, K, such as 128,256,64"
                )
            object.__setattr__(self, "tile", tuple(map(int, self.tile)))
        if _is_count(self.cluster) and self.cluster != 1 and (lack := target.lacks("clusters")):
            raise CompileError(f"cluster is {self.cluster}, but {lack}")
        for name, most in [
            ("stages", None),
            ("cluster", target.max_cluster),
            ("blocks", None),
            ("warps", MAX_WARPS),
            ("split", MAX_SPLIT),
            ("candidate", None),
        ]:
            value = getattr(self, name)
            if value is not None and not (_is_count(value) and value <= (most or value)):
                limits = f"from 1 to {most}" if most else "of at least 1"
                raise CompileError(f"{name} is {value!r}; give a whole number {limits}")
            object.__setattr__(self, name, value and int(value))  # The value may be a NumPy integer.
        for name in ("tf32", "exact", "watchdog", "trap", "autotune", "merge"):
            if getattr(self, name) not in (None, False, True):
                raise CompileError(f"{name} is {getattr(self, name)!r}; give True or False")
        object.__setattr__(self, "trap", self.trap is None or bool(self.trap))
        if self.blocks and self.blocks < (self.cluster or 1):
            raise CompileError(f"blocks is {self.blocks}, less than one cluster of {self.cluster}; raise it")
