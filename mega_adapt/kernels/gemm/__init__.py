"""What the GEMMs of the head and the experts share. Each adds its operands and its epilogue."""
