"""A table on a GPU. Its kernels are in Triton, and use no float atomics, so that results repeat bit for bit."""
