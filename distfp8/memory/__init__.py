"""Activation recompute and offload."""
