"""Reads the parts of a debug config that features share: values, layers, tensors and steps."""
