"""Counts the writes to a shard. Its version counter misses those through `.data` and through a DTensor."""

from typing import Any

from torch import Tensor

_ATTRIBUTE = "_distfp8_last_write"


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator changes."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def note(shard: Tensor) -> None:
    if type(shard) is Tensor:
        setattr(shard.untyped_storage(), _ATTRIBUTE, object())


def last(shard: Tensor) -> object:
    """The same object until the shard's memory is written to."""
    return vars(shard.untyped_storage()).setdefault(_ATTRIBUTE, object())
