"""Lowering from the `async` level to PTX text, and the named pass pipelines."""
