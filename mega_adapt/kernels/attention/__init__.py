"""Self-attention that skips the tiles which a mask hides. Its twin is torch's own attention."""
