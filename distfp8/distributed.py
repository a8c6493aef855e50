"""The names that scripts import from `transformer_engine.pytorch.distributed`."""

from distfp8.memory.recompute import checkpoint

__all__ = ["checkpoint"]
