"""The plan: for each tile of rows, the list of the blocks that any of its rows selected, which is its union."""

PLAN_KERNELS = "plan_kernel", "bitmap_plan_kernel"
