"""Passes at the `tile` level that find windows in gathers, with the algebra of the graph level."""
