"""A function for each table of docs/benchmarks.md. It yields the heading, and then the rows."""
