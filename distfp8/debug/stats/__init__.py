"""Measures tensors on each rank, and reduces the measurements to statistics of the whole tensor."""
