"""The passes of the `tile` level, from a grid of sequential programs to blocks whose tiles have layouts."""
