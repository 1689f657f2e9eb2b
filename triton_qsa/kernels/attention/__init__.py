"""The attention kernels. Start with `launch`, which runs them in order."""
