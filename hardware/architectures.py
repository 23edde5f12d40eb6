"""What each GPU generation offers: one row per target."""

from dataclasses import dataclass

from ..errors import CompileError

LANES = 32
WARPGROUP = 4  # Warps that issue one wgmma together, and that change their register count together.
MAX_WARPS = 32
MAX_EXTENT = 2**31 - 1  # Coordinates are 32-bit in TMA and in tiles; offsets are 64-bit.
MAX_BLOCKS = 2**31 - 1
VECTOR_BYTES = 16  # The widest access of one thread, and the granule of TMA.
MAX_BOX_EXTENT = 256
MAX_MAP_RANK = 5


@dataclass(frozen=True)
class Architecture:
    name: str
    capability: tuple[int, int]
    shared_bytes: int
    """Dynamic shared memory that one block may have."""
    processors: int
    """Multiprocessors of the usual card: for choices made at compile time, and for the interpreter."""
    max_cluster: int
    features: frozenset[str]
    """The instructions and number formats that not every target has. Passes ask for these, not for a name."""
    ptx: str = "8.2"
    """The earliest version of PTX that has all its instructions, so that the most drivers accept it."""
    registers: int = 65536
    """32-bit registers of one multiprocessor."""
    thread_registers: int = 255

    def registers_per_thread(self, warps: int) -> int:
        """What each thread of a block of `warps` warps can start with. They come in eights."""
        warpgroups = -(-warps // WARPGROUP)
        return min(self.registers // (warpgroups * WARPGROUP * LANES) // 8 * 8, self.thread_registers)

    def lacks(self, feature: str) -> str | None:
        """None if the target has a feature; else a sentence that names those that do."""
        if feature in self.features:
            return None
        others = ", ".join(row.name for row in ARCHITECTURES.values() if feature in row.features)
        return f"{self.name} has no {feature}; " + (f"compile for {others}" if others else "no target has it")


_HOPPER = frozenset({"TMA", "clusters", "setmaxnreg", "wgmma"})
_HOPPER |= {"tf32 products", "int8 products", "fp8 products", "coarse fp8 sums", "sparse wgmma"}

_BLACKWELL = frozenset({"TMA", "clusters", "setmaxnreg", "tcgen05"})
_BLACKWELL |= {"tf32 products", "int8 products", "fp8 products"}

ARCHITECTURES = {
    row.name: row
    for row in [
        Architecture("sm_90a", (9, 0), shared_bytes=232448, processors=132, max_cluster=8, features=_HOPPER),
        Architecture(
            "sm_100a", (10, 0), 232448, processors=148, max_cluster=8, features=_BLACKWELL, ptx="8.8"
        ),
    ]
}
DEFAULT_ARCHITECTURE = "sm_90a"


def architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise CompileError(f"unknown arch {name!r}; choose from {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]
