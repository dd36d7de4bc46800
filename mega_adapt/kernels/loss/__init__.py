"""The kernels of the cross-entropy and the entropy."""
