"""A stand-in for the cores of the 910B and the 910C. None of this is the chip or its binary.

It has two inputs. `stream` runs the instructions that triton-ascend 3.6 hands to `bisheng`, Huawei's library included.
`schedule` runs the scheduled IR, at which the older compilers end. Each drives a `core.Core`, which keeps a trace of
what its pipes are given. `races` checks the order of that trace, and `timing` times it at the `rates`.
"""
