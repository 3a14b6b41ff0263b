"""What the benchmarks share: their options and their tables."""
