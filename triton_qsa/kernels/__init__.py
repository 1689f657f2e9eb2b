"""Triton kernels and their launchers, in a folder for each op.

Importing a kernel fixes the target for the process (see `common.target`), so the backend imports them on first use.
"""
