"""Single operations, beside their peers."""
