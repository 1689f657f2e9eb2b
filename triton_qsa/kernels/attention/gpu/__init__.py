"""Attention's kernels for a GPU, where one SM gathers, multiplies and sums with no workspace in between."""
