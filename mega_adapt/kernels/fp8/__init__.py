"""Casts to fp8, and GEMMs of what they make."""
