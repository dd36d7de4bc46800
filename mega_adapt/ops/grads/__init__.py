"""Arithmetic on gradients: buckets, and weight gradients that add into them."""
