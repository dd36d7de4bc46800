"""The kernels of mixture-of-experts layers."""
