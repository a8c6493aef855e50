"""The autograd function that runs a plan, and what it keeps between calls."""
