"""A stand-in for an NPU that runs, on this CPU, the linalg that Huawei's front end makes of each launched kernel.

That checks how it lowered masks and addresses. The split over the cube and the vector cores comes later, and
`tune.chip` checks that.
"""
