"""The models, the recipes, the rivals' processes and the timing that the benchmarks share."""
