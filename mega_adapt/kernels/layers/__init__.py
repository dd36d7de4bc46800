"""What lies between a transformer layer's matrix products."""
