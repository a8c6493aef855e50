"""Flat buffers of scales and amax histories, and one layer's view of them."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8.capture import refuse_capture
from distfp8.parallel.collectives import all_reduce_max
from distfp8.parallel.layout import Experts
from distfp8.recipe import MixedScaling, Stateful
from distfp8_kernels import reference

FORWARD, BACKWARD = 0, 1
PASSES = "a forward pass", "a backward pass"
# Forward: activation, weight, output. Backward: gradient, dgrad. Results are not cast, so theirs stay unused.
SLOT_COUNTS = (3, 2)
SLOT_OF = {"activation": (FORWARD, 0), "weight": (FORWARD, 1), "gradient": (BACKWARD, 0)}


def initial_state(length: int, slots: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """(scale, history) before any update."""
    refuse_capture("the start of delayed scales")
    with torch.inference_mode(False):
        scale = torch.ones(slots, dtype=torch.float32, device=device)
        return scale, scale.new_zeros(length, slots)


class Slots:
    """One layer's scales for one direction: `fp8_meta["scaling_fwd"]` or `["scaling_bwd"]`.

    It has `width` slots for each GEMM or expert, one after another.
    """

    def __init__(self, scale: Tensor, amax_history: Tensor, fp8_max: float, width: int) -> None:
        self.fp8_max, self.width = fp8_max, width
        self.point_at(scale, amax_history)

    def point_at(self, scale: Tensor, amax_history: Tensor) -> None:
        self._scale, self._amax_history = scale, amax_history
        # Sliced once, not on every cast.
        self.scale_of, self.amax_of = (
            [values[slot :: self.width] for slot in range(self.width)] for values in (scale, amax_history[0])
        )

    @property
    def scale(self) -> Tensor:
        return self._scale

    @property
    def amax_history(self) -> Tensor:
        return self._amax_history

    def copy_(self, source: "Slots") -> None:
        """Takes over `source`, keeping its newest history and adapting its scales to our format."""
        history, scale = self._amax_history, source.scale.to(self._scale.device)
        kept = min(len(history), len(source.amax_history)) - 1
        history.zero_()
        history[0] = source.amax_history[0]
        if kept:
            history[-kept:] = source.amax_history[-kept:]
        if source.fp8_max != self.fp8_max:
            adapted = (scale * (self.fp8_max / source.fp8_max)).nan_to_num_()
            scale = torch.where(scale == 1, scale, adapted)
        self._scale.copy_(scale)


class Message(NamedTuple):
    """The columns of a bank that a reduction sends, and where each stands among its `length` values."""

    columns: tuple[int, ...] = ()
    places: tuple[int, ...] = ()
    length: int = 0


class ScaleBank:
    """One direction of all layers in a table. Each dense layer and each expert has `width` columns."""

    def __init__(self, recipe: Stateful, direction: int, device: torch.device) -> None:
        self.recipe, self.width = recipe, SLOT_COUNTS[direction]
        self.fp8_max = recipe.fp8_format.value[direction]
        self.rule = kernels.ScaleRule(recipe.margin, power_of_two=recipe.use_power_2_scales)
        self.scale, self.history = initial_state(recipe.amax_history_len, 0, device)
        self._index = functools.lru_cache(maxsize=1024)(functools.partial(_index_on, device))

    def grow(self, layers: int) -> None:
        scale, history = initial_state(len(self.history), layers * self.width, self.scale.device)
        scale[: len(self.scale)], history[:, : len(self.scale)] = self.scale, self.history
        self.scale, self.history = scale, history

    def views(self, indices: range) -> tuple[Tensor, Tensor]:
        columns = slice(indices.start * self.width, indices.stop * self.width)
        return self.scale[columns], self.history[:, columns]

    def columns(self, indices: range) -> range:
        return range(indices.start * self.width, indices.stop * self.width)

    def message(self, layers: Iterable[tuple[Sequence[int], Experts | None]]) -> Message:
        """For the columns of some layers. Ranks that hold other experts fill other places."""
        columns, places, length = list[int](), list[int](), 0
        for own, experts in layers:
            rank, size = (0, 1) if experts is None else (experts.ep_rank, experts.ep_size)
            columns += own
            places += range(length + rank * len(own), length + (rank + 1) * len(own))
            length += size * len(own)
        return Message(tuple(columns), tuple(places), length)

    def reduce(self, message: Message, group: ProcessGroup) -> None:
        """One MAX all-reduce of the newest amax. All ranks list their layers in matching order."""
        index, newest = self._index(message.columns), self.history[0]
        values = newest[index]
        if message.length == len(message.columns):
            all_reduce_max(values, group)
        else:
            places, whole = self._index(message.places), newest.new_zeros(message.length)
            whole[places] = values
            all_reduce_max(whole, group)
            values.copy_(whole[places])
        if not isinstance(index, slice):
            newest.index_copy_(0, index, values)

    def update(self, layers: list[range]) -> None:
        """Turns the newest amax into scales. Only `layers` can have one."""
        pick, compute = (
            self.recipe.amax_compute_algo,
            getattr(self.recipe, "scaling_factor_compute_algo", None),
        )
        if callable(pick) or compute is not None:
            for index in itertools.chain(*layers):
                self._update_with_callables(*self.views(range(index, index + 1)))
        else:
            most_recent = pick == "most_recent"
            kernels.update_scales(self.history, self.scale, self.fp8_max, self.rule, most_recent)

    @torch.no_grad()
    def _update_with_callables(self, scale: Tensor, history: Tensor) -> None:
        recipe, used = self.recipe, history[0] > 0
        if callable(recipe.amax_compute_algo):
            amax = recipe.amax_compute_algo(history.clone())
        else:
            amax = history.amax(0) if recipe.amax_compute_algo == "max" else history[0].clone()
        amax = _one_per_slot(amax, scale, "amax_compute_algo")
        if isinstance(recipe, MixedScaling) or recipe.scaling_factor_compute_algo is None:
            new = reference.scale_from_amax(amax, self.fp8_max, self.rule)
        else:
            new = recipe.scaling_factor_compute_algo(amax, scale.clone(), self.fp8_max, recipe)
            new = _one_per_slot(new, scale, "scaling_factor_compute_algo")
        scale.copy_(torch.where(used & (amax > 0) & (new > 0) & new.isfinite(), new, scale))
        history.copy_(torch.where(used.any(), reference.rolled(history), history))


def _one_per_slot(values: object, like: Tensor, function: str) -> Tensor:
    if not isinstance(values, Tensor) or values.numel() not in (1, len(like)):
        found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"{function} must return a tensor with a value for each of {len(like)} slots: {found}"
        )
    return values.to(like).reshape(-1).expand_as(like)


def _index_on(device: torch.device, columns: tuple[int, ...]) -> slice | Tensor:
    if columns == tuple(range(columns[0], columns[-1] + 1)):
        return slice(columns[0], columns[-1] + 1)
    refuse_capture("the first amax reduction of these layers")
    index = torch.tensor(columns, device="cpu")
    # From pageable memory the copy would wait for the device.
    return index.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else index.to(device)
