"""Norms and activations, which a cast computes on the way, and their gradients."""
