"""Applies patches and reports on them. It knows modules and functions, and no tensor."""
