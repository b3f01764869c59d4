"""A kernel or a host function in CUDA C++."""
