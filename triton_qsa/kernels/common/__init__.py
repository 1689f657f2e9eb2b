"""What the kernels of both ops share."""
