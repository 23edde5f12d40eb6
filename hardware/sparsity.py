"""2:4 structured sparsity, which keeps two of every four consecutive elements in a row.

A sparse M x K matrix is stored as its kept *values*, M x K/2, and their *positions* (NVIDIA's metadata), M x
K/16 of `ui16`. A word describes eight values: bits 2j and 2j + 1 give the position of value j in its group of
four. In a group, the first position is less than the second. For example, the row `0 5 0 7  3 0 0 4` has the
values `5 7 3 4` at the positions `1 3 0 3`.
"""

GROUP = 4
KEPT = 2
POSITION_BITS = 2
WORD_VALUES = 8  # How many values one `ui16` of positions describes.
WORD_COLUMNS = 16  # How many columns of the dense matrix those values span.

ORDER_RULE = "the two positions of a 2:4 sparse group must increase, unless both its values are zero"
ORDER_FIX = "store each group's values from left to right, as warploom.kernels.compress does"
