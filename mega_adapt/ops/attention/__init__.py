"""Attention on torch's fused kernels. Tensors are [sequence, batch, heads, head size]."""
