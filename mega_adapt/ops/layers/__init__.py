"""Norms, activations and rotary positions, with their gradients."""
