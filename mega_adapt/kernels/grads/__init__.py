"""Passes over gradient buckets."""
