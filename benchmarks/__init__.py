"""Whole-process comparisons with peers. docs/benchmarks.md has the method and the figures."""
