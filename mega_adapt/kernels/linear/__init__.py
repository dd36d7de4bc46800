"""A linear layer's GEMM with an adapter's term in it."""
