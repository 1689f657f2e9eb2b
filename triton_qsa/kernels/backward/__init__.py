"""The kernels of attention's backward pass. They take the forward pass's plan, and most of its stages."""
