"""Starts, times and records the benchmarks."""
