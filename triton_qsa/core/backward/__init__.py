"""The backward pass of attention. It is an op of its own, so that only those who train check it and compile it."""
