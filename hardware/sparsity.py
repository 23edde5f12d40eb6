"""2:4 sparsity: of each four neighbours in a row, two are kept.

A sparse M x K matrix is its kept *values*, M x K/2, and their *positions*, M x K/16 of `ui16`. Bits 2j and
2j + 1 of a word say where in its group of four the j-th of its eight values lies. In a group the first
position is less than the second. The row `0 5 0 7  3 0 0 4` has the values `5 7 3 4` at `1 3 0 3`.
"""

GROUP = 4
KEPT = 2
POSITION_BITS = 2
WORD_VALUES = 8  # The values whose positions one `ui16` holds...
WORD_COLUMNS = 16  # ...and the columns of the dense matrix that they lie in.
