"""Attention on torch's kernels, with its rotary embedding and dropout."""
