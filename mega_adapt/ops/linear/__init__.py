"""A linear layer: its description, the op that runs it, and where its gradient goes."""
