"""From tokens to rows that are sorted by expert, and back. Both ways only gather, so no sum is atomic."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Routes(NamedTuple):
    """A row is one of a token's choices. The rows of skipped choices are zeros, after the last expert's own.

    Zeros change no amax and no sum, and leaving those rows out would take the host.
    """

    # For each row. A skipped one has the token after the last.
    token: Tensor
    expert: Tensor
    prob: Tensor
    is_skipped: Tensor
    # [tokens, top_k]: the row of each choice.
    rows: Tensor
    counts: Tensor


def sort_by_expert(top_k_index: Tensor, top_k_weights: Tensor, experts: int) -> Routes:
    tokens, top_k = top_k_index.shape
    chosen, order = top_k_index.reshape(-1).long().sort(stable=True)
    is_skipped, expert = chosen >= experts, chosen.clamp(max=experts - 1)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
    # Not bincount, which waits for the device.
    counts = expert.new_zeros(experts).scatter_add_(0, expert, torch.ones_like(expert))
    token = (order // top_k).masked_fill(is_skipped, tokens)
    prob = top_k_weights.reshape(-1).index_select(0, order).masked_fill(is_skipped, 0)
    return Routes(token, expert, prob, is_skipped, rows.view(tokens, top_k), counts)


def dispatch(x: Tensor, routes: Routes) -> Tensor:
    return _Dispatch.apply(x, routes.token, routes.rows)


def combine(y: Tensor, routes: Routes) -> Tensor:
    return _Combine.apply(y, routes.token, routes.rows)


def _copy_to_rows(x: Tensor, token: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, 1)).index_select(0, token)


def _sum_of_rows(y: Tensor, rows: Tensor) -> Tensor:
    return y[rows].sum(1, dtype=y.dtype)


class _Dispatch(torch.autograd.Function):
    """Copies each token to its rows. Backward sums them, where torch's own would add with atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, token: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _copy_to_rows(x, token)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _sum_of_rows(dy, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    """Sums each token's rows. Backward copies its gradient to them."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, token: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(token)
        return _sum_of_rows(y, rows)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _copy_to_rows(dy, *ctx.saved_tensors), None, None
