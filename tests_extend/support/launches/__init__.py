"""A call of every Triton kernel, feature by feature, for compile_kernels.py."""
