"""The exchanges of context parallelism, on heads of [tokens, batch, heads, channels]."""

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.attention.sequences import Sequences, positions
from distfp8.parallel.differentiable import all_gather, all_to_all


class TokenOrder:
    """Between the ranks' tokens, one rank after another, and the order of the sequences."""

    def __init__(self, sequences: Sequences, tokens: int, ranks: int) -> None:
        place, start = positions(sequences, tokens, ranks)
        self._places = (start + place).flatten()
        numbers = torch.arange(len(self._places), device=place.device)
        self._sources = torch.empty_like(numbers).scatter(0, self._places, numbers)

    def by_sequence(self, by_rank: Tensor) -> Tensor:
        return by_rank.index_select(0, self._sources)

    def by_rank(self, by_sequence: Tensor) -> Tensor:
        return by_sequence.index_select(0, self._places)


def gather_keys_and_values(
    key: Tensor, value: Tensor, order: TokenOrder, group: ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Those of all ranks, in one collective."""
    both = order.by_sequence(all_gather(torch.cat((key, value), -1), group))
    return both[..., : key.shape[-1]], both[..., key.shape[-1] :]


def trade_tokens_for_heads(heads: Tensor, order: TokenOrder, group: ProcessGroup) -> Tensor:
    """All tokens of this rank's share of the heads. Key heads that are too few go to several ranks."""
    ranks = group.size()
    repeats = ranks // math.gcd(ranks, heads.shape[2])
    heads = heads if repeats == 1 else heads.repeat_interleave(repeats, 2)
    return order.by_sequence(all_to_all(heads.unflatten(2, (ranks, -1)).movedim(2, 0), group).flatten(0, 1))


def trade_heads_for_tokens(heads: Tensor, order: TokenOrder, group: ProcessGroup) -> Tensor:
    by_rank = order.by_rank(heads).unflatten(0, (group.size(), -1))
    return all_to_all(by_rank, group).movedim(0, 2).flatten(2, 3)
