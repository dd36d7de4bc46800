"""Rotary position embeddings (RoPE), and the split into queries, keys and values."""
