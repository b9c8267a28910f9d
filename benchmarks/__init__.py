"""Benchmarks. Contenders take turns within one run, and every result is checked before it is timed."""
