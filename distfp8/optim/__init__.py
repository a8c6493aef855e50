"""An optimizer with less state, which also casts the FP8 weights."""

from distfp8.optim.adamw import AdamW

__all__ = ["AdamW"]
