"""`distfp8.DotProductAttention`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8 import te_arguments
from distfp8.attention import context_parallel, masks, routes, sequences
from distfp8.attention.context_parallel import TokenOrder
from distfp8.attention.dropout import Dropout
from distfp8.attention.routes import Problem
from distfp8.attention.sequences import Sequences
from distfp8.checks.input_shapes import compare_shape
from distfp8.linear.shapes import autocast_dtype
from distfp8.memory.recompute import checkpoint
from distfp8.nn.norms import WithoutScales
from distfp8.parallel.layout import Layout, checked_group
from distfp8.quantization.tensor import plain

_NO_RING = (
    "cp_comm_type 'p2p' is served by 'all_gather': the results are the same, but each rank holds the keys "
    "and values of the whole sequence. 'a2a' holds less."
)
_ALONE = Layout(None, False, None)


def checked_format(qkv_format: str, argument: str = "qkv_format") -> str:
    if qkv_format not in ("sbhd", "bshd", "thd"):
        raise ValueError(f"{argument} must be 'sbhd', 'bshd' or 'thd', not {qkv_format!r}")
    return qkv_format


def checked_groups(heads: int, groups: int | None, ranks: int) -> int:
    groups = heads if groups is None else groups
    if min(heads, groups) < 1 or heads % groups:
        raise ValueError(f"num_attention_heads ({heads}) must be a multiple of num_gqa_groups ({groups})")
    if groups % ranks:
        raise ValueError(f"the {groups} key heads must be divisible by the tensor-parallel size ({ranks})")
    return groups


def _tokens_first(heads: Tensor, qkv_format: str) -> Tensor:
    """A view of [tokens, batch, heads, channels]."""
    return heads[:, None] if qkv_format == "thd" else heads.transpose(0, 1) if qkv_format == "bshd" else heads


class DotProductAttention(WithoutScales):
    """softmax(query @ key.T * softmax_scale) @ value for each head, in high precision.

    Head counts are those of the whole layer. `kv_channels` may be (the key's size, the value's size).
    """

    # Layouts hold the groups, because a copy of a module shares them.
    _tp = _cp = _ALONE
    # Pickles of the first release have none of the following.
    cp_comm_type, attention_type = "all_gather", "self"
    softmax_scale: float | None = None
    get_rng_state_tracker: Callable[[], Any] | None = None
    # (heads, channels) of this rank's query, key and value.
    _head_shapes: list[tuple[int, int]] | None = None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        *,
        softmax_scale: float | None = None,
        attention_type: str = "self",
        layer_number: int | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        tp_group: ProcessGroup | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        cp_group: ProcessGroup | None = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        name: str | None = None,
        **te_options: Any,
    ) -> None:
        """`sequence_parallel` changes nothing here: attention has all of a rank's tokens either way."""
        super().__init__()
        te_arguments.check(self, te_options)
        if attention_type not in ("self", "cross"):
            raise ValueError(f"attention_type must be 'self' or 'cross', not {attention_type!r}")
        if not 0 <= attention_dropout <= 1:
            raise ValueError(f"attention_dropout must be from 0 to 1, not {attention_dropout}")
        group = checked_group(tp_group, "tp_group")
        self.tp_size = group.size() if group is not None and tp_size == 1 else tp_size
        groups = checked_groups(num_attention_heads, num_gqa_groups, self.tp_size)
        key_size, value_size = (kv_channels, kv_channels) if isinstance(kv_channels, int) else kv_channels
        heads = (num_attention_heads, key_size), (groups, key_size), (groups, value_size)
        self._head_shapes = [(count // self.tp_size, size) for count, size in heads]
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, groups
        self.attention_dropout, self.softmax_scale = attention_dropout, softmax_scale
        self.qkv_format, self.attention_type = checked_format(qkv_format), attention_type
        self.attn_mask_type = masks.checked_mask_type(attn_mask_type)
        self.window_size = masks.checked_window_size(window_size)
        self.name, self.layer_number, self.get_rng_state_tracker = name, layer_number, get_rng_state_tracker
        if tp_group is not None:
            self.set_tensor_parallel_group(tp_group)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    @property
    def cp_group(self) -> ProcessGroup | None:
        return self._cp.group

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        """The ranks that split the heads. Each draws its own dropout mask."""
        self._tp = Layout(None, False, checked_group(tp_group, "tp_group"))

    def set_context_parallel_group(
        self,
        cp_group: ProcessGroup | None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """The ranks that split each sequence. The exchanges need no `cp_stream` of their own."""
        if cp_comm_type not in ("p2p", "all_gather", "a2a"):
            raise ValueError(f"cp_comm_type must be 'all_gather', 'a2a' or 'p2p', not {cp_comm_type!r}")
        group = checked_group(cp_group, "cp_group")
        if group is not None:
            ranks = dist.get_process_group_ranks(group)
            if cp_global_ranks is not None and list(cp_global_ranks) != ranks:
                raise ValueError(
                    f"cp_global_ranks is {list(cp_global_ranks)}, but cp_group has the ranks {ranks}"
                )
            if cp_comm_type == "a2a" and self._head_shapes and self._head_shapes[0][0] % len(ranks):
                heads = self._head_shapes[0][0]
                raise ValueError(
                    f"cp_comm_type 'a2a' cannot split a rank's {heads} heads over {len(ranks)} ranks"
                )
            if cp_comm_type == "p2p":
                warnings.warn(_NO_RING, stacklevel=1)
        self._cp, self.cp_comm_type = Layout(None, False, group), cp_comm_type

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        *,
        checkpoint_core_attention: bool = False,
        **te_options: Any,
    ) -> Tensor:
        """Returns the heads merged into the last dimension. An argument that is None is the module's own."""
        te_arguments.check(self, te_options)
        qkv_format = checked_format(qkv_format or self.qkv_format)
        mask_type = masks.checked_mask_type(attn_mask_type or self.attn_mask_type)
        window = masks.window_of(mask_type, masks.checked_window_size(window_size) or self.window_size)
        query, key, value = self._checked_heads([query_layer, key_layer, value_layer], qkv_format)
        self._compare_with_cp_ranks(query, key, cu_seqlens_q)
        of_queries = self.sequences(query, qkv_format, "q", cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q)
        of_keys, is_self = of_queries, self.attention_type == "self" and len(key) == len(query)
        if is_self and cu_seqlens_kv is None:
            cu_seqlens_kv = cu_seqlens_q
        if is_self and cu_seqlens_kv_padded is None:
            cu_seqlens_kv_padded = cu_seqlens_q_padded
        if not (is_self and cu_seqlens_kv is cu_seqlens_q and cu_seqlens_kv_padded is cu_seqlens_q_padded):
            of_keys = self.sequences(
                key, qkv_format, "kv", cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv
            )
        both = self._paired(of_queries, of_keys, query, key)
        shape = query.shape[1], query.shape[2], len(query), len(key) * self._cp.size
        mask = masks.checked_mask(attention_mask, mask_type, shape, both is not None)
        is_square = len(query) == len(key) if both is None else is_self and of_queries is not None
        ends_at_padding = "padding" in mask_type and window.bottom_right and not (window.is_open or is_self)
        if ends_at_padding and both is None and mask is not None and all(shape):
            both = sequences.without_padding(mask, shape[0], self._cp.size * len(query), shape[3])
        problem = Problem(window, mask, both, is_square, self.softmax_scale, self._dropout())
        attend = functools.partial(self._attend, problem, qkv_format == "thd")
        if checkpoint_core_attention and torch.is_grad_enabled():
            context = checkpoint(attend, query, key, value, get_rng_state_tracker=self.get_rng_state_tracker)
        else:
            context = attend(query, key, value)
        return (context[:, 0] if qkv_format == "thd" else _tokens_first(context, qkv_format)).flatten(-2)

    def _checked_heads(self, heads: list[Tensor], qkv_format: str) -> list[Tensor]:
        shapes = [tuple(each.shape) for each in heads]
        found, dims, batch = (
            [shape[-2:] for shape in shapes],
            3 if qkv_format == "thd" else 4,
            qkv_format.find("b"),
        )
        if (
            any(len(shape) != dims for shape in shapes)
            or found != (self._head_shapes or found)
            or shapes[1][:-1] != shapes[2][:-1]
            or (batch >= 0 and shapes[0][batch] != shapes[1][batch])
        ):
            raise ValueError(
                f"query, key and value must be in the format {qkv_format} and end in the (heads, channels) "
                f"{self._head_shapes}, unlike the shapes {shapes}"
            )
        dtype = autocast_dtype(heads[0], heads[1])
        if dtype is None and not heads[0].dtype == heads[1].dtype == heads[2].dtype:
            raise TypeError(f"query, key and value differ in dtype: {[each.dtype for each in heads]}")
        return [_tokens_first(plain(each).to(dtype or each.dtype), qkv_format) for each in heads]

    def _compare_with_cp_ranks(self, query: Tensor, key: Tensor, cu_seqlens: object) -> None:
        if self._cp.group is not None and not torch.compiler.is_compiling():
            count = cu_seqlens.numel() if isinstance(cu_seqlens, Tensor) else 0
            sizes = torch.Size((len(query), len(key), count, *query.shape[1:]))
            who = "the context-parallel ranks, with (queries, keys, cu_seqlens, batch, heads, channels),"
            compare_shape(sizes, "attention", who, self._cp.group, query.device)

    def sequences(
        self,
        heads: Tensor,
        qkv_format: str,
        kind: str,
        cu_seqlens: Tensor | None,
        padded: Tensor | None,
        longest: int | None,
    ) -> Sequences | None:
        """Of `heads`, which start with (tokens, batch). None if each row of the batch is one sequence."""
        name, ranks = f"cu_seqlens_{kind}", self._cp.size
        if qkv_format == "thd":
            return sequences.packed(
                ranks * len(heads), heads.device, name, cu_seqlens, padded, longest, ranks
            )
        if padded is not None:
            raise ValueError(f"{name}_padded is for the format 'thd', not {qkv_format!r}")
        if ranks > 1 and len(heads) % 2:
            raise ValueError(
                f"context parallelism over {ranks} ranks needs a sequence whose length is a multiple of "
                f"{2 * ranks}, not {ranks * len(heads)}"
            )
        if cu_seqlens is None:
            return None
        return sequences.batched(heads.shape[1], ranks * len(heads), heads.device, name, cu_seqlens)

    def _paired(
        self, queries: Sequences | None, keys: Sequences | None, query: Tensor, key: Tensor
    ) -> tuple[Sequences, Sequences] | None:
        if queries is None and keys is None:
            return None
        keys = keys or sequences.batched(key.shape[1], self._cp.size * len(key), key.device)
        queries = queries or sequences.batched(query.shape[1], self._cp.size * len(query), query.device)
        if len(queries.lengths) != len(keys.lengths):
            raise ValueError("cu_seqlens_q and cu_seqlens_kv must have the same shape")
        return queries, keys

    def _dropout(self) -> Dropout:
        """Ranks that hold different heads or tokens need different masks.

        A tracker gives TP ranks theirs. But the seed that tells CP ranks apart replaces the tracker's.
        """
        tp = _ALONE if self.get_rng_state_tracker is not None and self._cp.size == 1 else self._tp
        rank = None if tp.size * self._cp.size == 1 else tp.rank * self._cp.size + self._cp.rank
        return Dropout(self.attention_dropout if self.training else 0.0, rank)

    def _attend(self, problem: Problem, is_packed: bool, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        forks = self.get_rng_state_tracker is not None and problem.dropout.probability
        with (
            self.get_rng_state_tracker().fork()
            if self.get_rng_state_tracker and forks
            else contextlib.nullcontext()
        ):
            if self._cp.group is None:
                return routes.attend(query, key, value, problem)
            return self._attend_in_parallel(problem, is_packed, query, key, value, self._cp.group)

    def _attend_in_parallel(
        self,
        problem: Problem,
        is_packed: bool,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        group: ProcessGroup,
    ) -> Tensor:
        def order(heads: Tensor, index: int) -> TokenOrder:
            packed = problem.sequences[index] if is_packed and problem.sequences else None
            whole = packed or sequences.batched(1, group.size() * len(heads), heads.device)
            return TokenOrder(whole, len(heads), group.size())

        key_order = order(key, 1)
        # A mask has this rank's queries, so they stay here.
        if self.cp_comm_type != "a2a" or problem.mask is not None:
            key, value = context_parallel.gather_keys_and_values(key, value, key_order, group)
            return routes.attend(query, key, value, problem._replace(rank=group.rank(), ranks=group.size()))
        query_order = order(query, 0)
        query = context_parallel.trade_tokens_for_heads(query, query_order, group)
        key, value = (
            context_parallel.trade_tokens_for_heads(each, key_order, group) for each in (key, value)
        )
        return context_parallel.trade_heads_for_tokens(
            routes.attend(query, key, value, problem), query_order, group
        )
