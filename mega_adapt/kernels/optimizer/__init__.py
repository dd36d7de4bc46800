"""The optimizer's two passes, each one launch for all parameters."""
