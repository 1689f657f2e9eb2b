"""The plan: for each tile of rows, the list of the blocks that any of its rows selected, which is its union."""

PLAN_KERNELS = "prepare_kernel", "sort_blocks_kernel", "sort_slots_kernel", "union_kernel"
