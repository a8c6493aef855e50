"""Kernels around attention."""
