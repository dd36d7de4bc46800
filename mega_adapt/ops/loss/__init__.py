"""Cross-entropy, log-probabilities and entropy over a sharded vocabulary."""
