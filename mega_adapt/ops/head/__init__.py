"""The output projection and its loss, a chunk of tokens at a time."""
