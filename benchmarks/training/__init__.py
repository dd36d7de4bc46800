"""Whole steps, layers and training runs, in Megatron's own modules."""
