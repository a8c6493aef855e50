"""Counts the writes to a shard. Its version counter misses those through `.data` and through a DTensor."""

from torch import Tensor

_ATTRIBUTE = "_distfp8_last_write"


def note(shard: Tensor) -> None:
    if type(shard) is Tensor:
        setattr(shard.untyped_storage(), _ATTRIBUTE, object())


def last(shard: Tensor) -> object:
    """The same object until the shard's memory is written to."""
    return vars(shard.untyped_storage()).setdefault(_ATTRIBUTE, object())
