"""Draws a training configuration from a seed, and trains it on stock Megatron and with us."""
