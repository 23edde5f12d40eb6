"""What each GPU generation offers, as a table with one row per target.

A multiprocessor is an SM. TMA is the Tensor Memory Accelerator, the engine that copies boxes of an array
between global and shared memory on Hopper and later. An MMA is a matrix multiply-accumulate instruction.
"""

from dataclasses import dataclass

from ..errors import CompileError

LANES = 32
WARPGROUP = 4  # Warps that issue one wgmma together, and that change their register count together.
MAX_WARPS = 32
MAX_EXTENT = 2**31 - 1  # Coordinates are 32-bit in TMA and in tiles; offsets are 64-bit.
MAX_BLOCKS = 2**31 - 1
VECTOR_BYTES = 16  # The widest access of one thread, and the unit of TMA's alignment.
SYSTEM_SHARED_BYTES = 1024  # Shared memory that the driver reserves for each resident block.
MAX_BOX_EXTENT = 256
MAX_MAP_RANK = 5
MAX_LARGE_PARAMETERS = 32764  # The bytes of a kernel's parameters, from PTX 8.1 and CUDA 12.1 on.


def usable_share(cluster: int) -> tuple[int, int]:
    """The fraction of the multiprocessors that clusters of this size can use, as (numerator, denominator).

    A cluster must fit in one group of multiprocessors (a GPC), so large clusters leave some of them idle.
    """
    return (10, 11) if cluster > 2 else (1, 1)


@dataclass(frozen=True)
class Architecture:
    name: str
    capability: tuple[int, int]
    shared_bytes: int
    """Dynamic shared memory that one block may have."""
    processors: int
    """The multiprocessor count of the target's usual card, for compile-time choices and the interpreter."""
    max_cluster: int
    features: frozenset[str]
    """The instructions and dtypes that only some targets have. Passes test these, not the target's name."""
    ptx: str
    """The first PTX version that supports the target. Some of its instructions need a later one."""
    registers: int = 65536
    """The number of 32-bit registers in one multiprocessor."""
    thread_registers: int = 255

    def registers_per_thread(self, warps: int) -> int:
        """How many registers each thread starts with in a block of `warps` warps."""
        warpgroups = -(-warps // WARPGROUP)
        return min(self.registers // (warpgroups * WARPGROUP * LANES) // 8 * 8, self.thread_registers)

    def shared_bytes_for(self, resident: int) -> int:
        """The dynamic shared memory that each of this many blocks on one multiprocessor may have."""
        return (self.shared_bytes + SYSTEM_SHARED_BYTES) // resident - SYSTEM_SHARED_BYTES

    def resident_blocks(self, cluster: int) -> int:
        """How many blocks run at once in clusters of this size, with one block per multiprocessor."""
        usable, among = usable_share(cluster)
        return self.processors * usable // among // cluster * cluster

    @property
    def multiplies_by_warp(self) -> bool:
        """Whether its best MMA is `mma.sync`, which one warp runs on its own registers."""
        return self.features.isdisjoint(("wgmma", "tcgen05"))

    @property
    def is_portable(self) -> bool:
        """Whether later GPUs can run its PTX. NVIDIA marks architecture-specific targets with an "a"."""
        return not self.name.endswith("a")

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability >= self.capability if self.is_portable else capability == self.capability

    def lacks(self, feature: str) -> str | None:
        """None if the target has the feature; otherwise a message that names the targets that have it."""
        if feature in self.features:
            return None
        others = ", ".join(row.name for row in ARCHITECTURES.values() if feature in row.features)
        return f"{self.name} has no {feature}; " + (f"compile for {others}" if others else "no target has it")


_EVERY = frozenset({"tf32 MMA", "int8 MMA"})
_FP8, _INT4 = {"fp8 MMA", "fp8 conversions"}, {"int4 MMA"}
_AMPERE = _EVERY | _INT4
_ADA = _AMPERE | _FP8
_SINCE_HOPPER = (
    _EVERY | _FP8 | {"TMA", "clusters", "setmaxnreg", "stmatrix", "elect.sync", "mbarrier.try_wait"}
)
_SINCE_HOPPER |= {"dependent launch", "bf16 additions"}
_HOPPER = _SINCE_HOPPER | {"wgmma", "coarse fp8 accumulation", "sparse wgmma"}
_BLACKWELL = _SINCE_HOPPER | {"tcgen05", "block-scaled MMA", "launch control", "fallback clusters"}
_RTX_50 = _SINCE_HOPPER | _INT4 | {"emulated int4"}

ARCHITECTURES = {
    row.name: row
    for row in [
        Architecture("sm_80", (8, 0), 166912, processors=108, max_cluster=1, features=_AMPERE, ptx="7.0"),
        Architecture("sm_86", (8, 6), 101376, processors=84, max_cluster=1, features=_AMPERE, ptx="7.1"),
        Architecture("sm_89", (8, 9), 101376, processors=128, max_cluster=1, features=_ADA, ptx="7.8"),
        Architecture("sm_90a", (9, 0), 232448, processors=132, max_cluster=8, features=_HOPPER, ptx="8.0"),
        Architecture(
            "sm_100a", (10, 0), 232448, processors=148, max_cluster=8, features=_BLACKWELL, ptx="8.6"
        ),
        Architecture("sm_120a", (12, 0), 101376, processors=170, max_cluster=8, features=_RTX_50, ptx="8.7"),
    ]
}
DEFAULT_ARCHITECTURE = "sm_90a"


def architecture(name: str) -> Architecture:
    if str(name) not in ARCHITECTURES:
        raise CompileError(f"unknown arch {name!r}; choose from {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]


def is_fallback(smaller: int, cluster: int) -> bool:
    """Whether a launch that prefers clusters of size `cluster` can fall back to size `smaller`."""
    return 0 < smaller < cluster and cluster % smaller == 0


def best_for(capability: tuple[int, int]) -> Architecture | None:
    """The newest target that runs on a GPU of this compute capability."""
    return next((row for row in reversed(ARCHITECTURES.values()) if row.runs_on(capability)), None)
