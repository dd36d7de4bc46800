"""Speed and memory beside stock Megatron and our peers. See docs/benchmarks.md."""
