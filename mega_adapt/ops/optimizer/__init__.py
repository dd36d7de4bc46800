"""The norm of many gradients, and Adam's update of many parameters."""
