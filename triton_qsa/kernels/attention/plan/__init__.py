"""The plan: for each tile of rows, the list of the blocks that any of its rows selected."""
