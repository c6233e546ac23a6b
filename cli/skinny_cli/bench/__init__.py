"""`skinny-kernels bench`. docs/benchmarks.md gives the method."""
