"""Draws a training configuration from a seed, trains it, and judges the run against float64."""
