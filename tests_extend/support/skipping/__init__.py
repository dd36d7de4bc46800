"""Finds what a step of ours skips of stock's, and changes it as a user would."""
