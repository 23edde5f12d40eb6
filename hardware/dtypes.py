"""The dtypes that a tile can hold, by their MLIR names."""

from typing import Literal, NamedTuple

Kind = Literal["float", "signed", "unsigned", "bool"]


class DType(NamedTuple):
    name: str
    kind: Kind
    bytes: int
    """Its size in memory. A bool takes a byte, holding 0 or 1."""
    numpy: str
    """Its name in NumPy or in ml_dtypes."""

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    def wrap(self, value: int) -> int:
        """The value of a Python integer after conversion to this integer or bool dtype."""
        if self.kind == "bool":
            return int(value != 0)
        half = 1 << (8 * self.bytes - 1)
        return value % (2 * half) if self.kind == "unsigned" else (value + half) % (2 * half) - half


FP8_OVERFLOWS = {"f8E4M3FN": 464.0, "f8E5M2": 61440.0}
"""Where each 8-bit float overflows: half a step above its largest finite value.

A tie rounds to even, which is down in E4M3 and up in E5M2.
"""

DTYPES = {
    row.name: row
    for row in [
        DType("f64", "float", 8, "float64"),
        DType("f32", "float", 4, "float32"),
        DType("f16", "float", 2, "float16"),
        DType("bf16", "float", 2, "bfloat16"),
        DType("f8E4M3FN", "float", 1, "float8_e4m3fn"),
        DType("f8E5M2", "float", 1, "float8_e5m2"),
        *(DType(f"i{8 * size}", "signed", size, f"int{8 * size}") for size in (1, 2, 4, 8)),
        *(DType(f"ui{8 * size}", "unsigned", size, f"uint{8 * size}") for size in (1, 2, 4, 8)),
        DType("i1", "bool", 1, "bool"),
        DType("index", "signed", 8, "int64"),
    ]
}
