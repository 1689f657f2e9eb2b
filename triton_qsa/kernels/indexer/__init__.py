"""The indexer's kernels. Start with `launch`, which runs them in order."""
