"""A stand-in for Ascend's cores that walks the scheduled IR of Huawei's compiler.

`translate` turns the IR into Python, `core` carries out its operations and lists their work, `timing` replays
that list at published rates, and `races` checks its order. The values follow the IR's stated meaning; none of this is
the chip or its binary.
"""
