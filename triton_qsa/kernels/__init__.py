"""Triton kernels and their launchers.

Importing a module here fixes the target for the process (see `target`), so the backend imports them on first use.
"""
