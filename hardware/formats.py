"""The number formats that a tile can hold, by their MLIR names."""

from typing import Literal, NamedTuple

Kind = Literal["float", "signed", "unsigned", "bool"]


class Format(NamedTuple):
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
        """What a whole number becomes in this integer or bool format."""
        if self.kind == "bool":
            return int(value != 0)
        half = 1 << (8 * self.bytes - 1)
        return value % (2 * half) if self.kind == "unsigned" else (value + half) % (2 * half) - half


FORMATS = {
    row.name: row
    for row in [
        Format("f64", "float", 8, "float64"),
        Format("f32", "float", 4, "float32"),
        Format("f16", "float", 2, "float16"),
        Format("bf16", "float", 2, "bfloat16"),
        Format("f8E4M3FN", "float", 1, "float8_e4m3fn"),
        Format("f8E5M2", "float", 1, "float8_e5m2"),
        *(Format(f"i{8 * size}", "signed", size, f"int{8 * size}") for size in (1, 2, 4, 8)),
        *(Format(f"ui{8 * size}", "unsigned", size, f"uint{8 * size}") for size in (1, 2, 4, 8)),
        Format("i1", "bool", 1, "bool"),
        Format("index", "signed", 8, "int64"),
    ]
}
