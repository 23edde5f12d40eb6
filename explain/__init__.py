"""Why a program is as fast as it is, with no GPU.

A `subject` is a program with the shapes of one call. Whatever studies it gives a `report`: a few lines for a
terminal, plain data for JSON, and a page built from `markup`.
"""
