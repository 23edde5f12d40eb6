"""What the compiler knows about GPUs, with no IR: architectures, dtypes, layouts and a cost model."""
