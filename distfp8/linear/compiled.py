"""The fused function in a compiled graph. Importing this module imports the compiler.

The graph holds operators that run the very passes of eager mode, and knows only the shapes of their results.
So recipes, caches, delayed scales and the debugger work unchanged, and none of them causes a recompilation.
Decisions and saved operands go from one operator to the next on handles.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8 import _compat
from distfp8.compile.compiler_state import handle_to, object_of
from distfp8.compile.effects import TAGS, effect
from distfp8.linear import chain, operands
from distfp8.linear.call import Call
from distfp8.linear.chain import FIRST_WEIGHT, SECOND_WEIGHT, Chain, ChainSaved, ChainTensors
from distfp8.linear.state import LinearState, update_converted
from distfp8.linear.steps import Activation, LinearStep, Norm
from distfp8.linear.weights.wgrad_queue import split_like
from distfp8.memory.offload import note_compiled_layer
from distfp8.quantization.plain_parts import from_plain_parts, to_plain_parts
from distfp8.quantization.plan import Cast
from distfp8.quantization.tensor import Float8Tensor
from distfp8.scaling import traced_autocast


@dataclasses.dataclass
class _Prepared:
    state: LinearState
    call: Call
    has_run: bool = False

    def next_run(self) -> Call:
        is_replay, self.has_run = self.has_run, True
        return dataclasses.replace(self.call, is_replay=True) if is_replay else self.call


def _object_of(handle: Tensor) -> Any:
    payload = object_of(handle)
    if payload is None:
        raise RuntimeError(
            "a compiled distfp8 layer has lost what it saved for backward. Saved-tensor hooks that copy, "
            "such as save_on_cpu, do not work around compiled layers."
        )
    return payload


def _blank_handle(*_: Any) -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def _spread(listed: Sequence[Any], present: Sequence[bool]) -> ChainTensors:
    """An operator's list has no None. `present` says where those belong."""
    remaining = iter(listed)
    return ChainTensors.from_flat([next(remaining) if is_present else None for is_present in present])


def _real_weight(
    state: LinearState | None, call: Call | None, parts: Sequence[Any], in_backward: bool
) -> Sequence[Any]:
    if state is None or call is None:
        return parts
    if in_backward and (call.fuses_wgrad or call.wgrad_queue is not None):
        # The graph may hand in an alias of the Parameter, without its `grad` and `main_grad`.
        return state.parameters()
    if parts[0].dim() != 1:
        return parts
    if state.source is not None:
        # Of a placeholder, an operator gets only the handle.
        return [state.source.placeholder(parts[0].dtype)]
    # Of a weight that exists only in FP8, it gets nothing.
    weight: list[Any] = state.parameters()
    return [part.mT if part.is_transposed else part for part in weight]


def _with_real_weights(
    tensors: ChainTensors, states: Sequence[Any], whole: Chain, in_backward: bool
) -> ChainTensors:
    return tensors._replace(
        first_weight=_real_weight(states[0], whole.first, tensors.first_weight, in_backward),
        second_weight=_real_weight(states[1], whole.second, [tensors.second_weight], in_backward)[0],
    )


def _unshared(saved: ChainSaved, inputs: Sequence[Tensor]) -> ChainSaved:
    """The graph reuses the memory of whatever it thinks is dead. It hands plain weights in again."""
    storages = {id(tensor.untyped_storage()) for tensor in inputs}
    changes = {
        name: None if name.endswith("weight") and isinstance(operand, Tensor) else operand.clone()
        for name, operand in saved._asdict().items()
        if operand is not None
        and any(id(part.untyped_storage()) in storages for part in operands.flatten([operand])[0])
    }
    return saved._replace(**changes)


def _prepare_layer(
    handle: Tensor,
    shape: Sequence[int],
    where: torch.device,
    dtype: torch.dtype,
    grad_enabled: bool,
    is_first_microbatch: bool | None,
    fuse_wgrad: bool,
    delay_wgrad: bool,
    counts: Tensor | None,
    block: int,
) -> Tensor:
    """An effect is never recomputed, so a checkpoint inside the graph hands the same handle in again."""
    state, scope = _object_of(handle)(), traced_autocast.scope_of(block)
    options = is_first_microbatch, fuse_wgrad, delay_wgrad, counts, scope
    call = state.prepare(torch.Size(shape), where, dtype, grad_enabled, *options)
    if grad_enabled:
        call.allow_replay()
    return handle_to(_Prepared(state, call))


_prepare = effect("prepare", _prepare_layer, _blank_handle)


@torch.library.custom_op("distfp8::forward", mutates_args=(), tags=TAGS)
def _forward(
    inputs: list[Tensor],
    anchor: Tensor | None,
    first: Tensor | None,
    second: Tensor | None,
    present: Sequence[bool],
    needs: Sequence[bool],
    returned: Sequence[bool],
    keeps_input: bool,
    eps: float | None,
    function: str | None,
    flags: Sequence[bool],
    shape: Sequence[int],
    dtype: torch.dtype,
    fp8_input: Tensor | None,
    fp8_layouts: Sequence[int] | None,
) -> tuple[Tensor, Tensor]:
    norm = None if eps is None else Norm(eps, flags[0], flags[1])
    activation = None if function is None else Activation(function, flags[2], flags[3])
    prepared = [None if handle is None else _object_of(handle) for handle in (first, second)]
    states, calls = (
        [each and each.state for each in prepared],
        [each and each.next_run() for each in prepared],
    )
    whole = Chain(norm, calls[0], activation, calls[1], dtype)
    tensors = _spread(from_plain_parts(inputs, fp8_layouts) if fp8_layouts else inputs, present)
    if fp8_input is not None:
        tensors = tensors.with_fp8_input(_object_of(fp8_input))
    if any(needs):
        note_compiled_layer()
    with torch.no_grad():
        tensors = _with_real_weights(tensors, states, whole, in_backward=False)
        y, _, saved = chain.forward(whole, tensors, ChainTensors.from_flat(needs) if any(needs) else None)
        ran = (states, whole.for_backward(), _unshared(saved, inputs)) if any(needs) else ()
    return y.contiguous(), handle_to(ran)


@_forward.register_fake
def _(inputs: list[Tensor], *others: Any) -> tuple[Tensor, Tensor]:
    return inputs[0].new_empty(others[-4], dtype=others[-3]), _blank_handle()


@_forward.register_torch_dispatch(Float8Tensor)
def _(cls: type, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Any other operator would get the decoded values."""
    inputs, layouts = to_plain_parts(args[0])
    return func(inputs, *args[1:-1], layouts)


_DTYPES = [None, torch.float32, torch.bfloat16, torch.float16, torch.float64]


@torch.library.custom_op("distfp8::backward", mutates_args=(), tags=TAGS)
def _backward(
    ran: Tensor,
    dy: Tensor,
    inputs: list[Tensor],
    present: Sequence[bool],
    needs: Sequence[bool],
    dtype_codes: Sequence[int],
    shapes: Sequence[int],
) -> list[Tensor]:
    """`shapes` has (position, rows, cols) for each gradient to return, with -1 rows for a vector."""
    (states, whole, saved), dtypes = _object_of(ran), [_DTYPES[code] for code in dtype_codes]
    tensors = _with_real_weights(_spread(inputs, present), states, whole, in_backward=True)
    last = whole.second or whole.first
    if last is not None and last.wgrad_queue is not None and not isinstance(last.plan.wgrad.left, Cast):
        dy = dy.clone()  # wgrad will read it after the graph has reused its memory.
    with torch.no_grad():
        found = chain.backward(
            whole, tensors, ChainTensors.from_flat(dtypes), list(saved), dy, ChainTensors.from_flat(needs)
        )
    gradients = [found[position].to(dtypes[position]).contiguous() for position in shapes[::3]]
    gradients = [each.flatten(0, 1) if each.dim() == 3 else each for each in gradients]
    return [*gradients, torch.zeros(1, dtype=torch.float32, device="cpu")]


@_backward.register_fake
def _(
    ran: Tensor, dy: Tensor, inputs: Any, present: Any, needs: Any, dtype_codes: Any, shapes: Any
) -> list[Tensor]:
    gradients = [
        dy.new_empty(cols if rows == -1 else (rows, cols), dtype=_DTYPES[dtype_codes[position]])
        for position, rows, cols in zip(shapes[::3], shapes[1::3], shapes[2::3], strict=True)
    ]
    return [*gradients, torch.empty(1, dtype=torch.float32, device="cpu")]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    listed, anchor, _, _, present, needs, returned, keeps_input = inputs[:8]
    tensors = _spread(listed, present).flat()
    read = ChainTensors.from_flat(present)._replace(x=keeps_input, first_bias=False, second_bias=False).flat()
    ctx.save_for_backward(
        output[1], *(tensor for tensor, is_read in zip(tensors, read, strict=True) if is_read)
    )
    shapes: list[int] = []
    for position in range(FIRST_WEIGHT + 1):
        if returned[position]:
            parts = tensors[position:] if position == FIRST_WEIGHT else [tensors[position]]
            rows = -1 if parts[0].dim() == 1 else sum(math.prod(part.shape[:-1]) for part in parts)
            shapes += [position, rows, parts[0].shape[-1]]
    codes = [_DTYPES.index(None if tensor is None else tensor.dtype) for tensor in tensors]
    ctx.options, ctx.present, ctx.anchored = (read, needs, codes, shapes), present, anchor is not None


def _differentiate(ctx: Any, dy: Tensor, _: Any) -> tuple[Any, ...]:
    ran, *inputs = ctx.saved_tensors
    read, *_, shapes = ctx.options
    *gradients, for_anchor = _backward(ran, dy, inputs, *ctx.options)
    found = dict(zip(shapes[::3], gradients, strict=True))
    every = [found.get(position) for position in range(FIRST_WEIGHT)]
    every += split_like(found.get(FIRST_WEIGHT), _spread(inputs, read).first_weight)
    # Only the weights of experts have three dimensions.
    pairs = zip(every, _spread(inputs, read).flat(), strict=False)
    every = [dx if dx is None or x is None or x.dim() < 3 else dx.view(x.shape) for dx, x in pairs]
    listed = [gradient for gradient, is_present in zip(every, ctx.present, strict=True) if is_present]
    return listed, for_anchor if ctx.anchored else None, *[None] * 13


def _wait_for(ran: Tensor) -> None:
    """Keeps a layer ahead of the scale update at the end of its `autocast`."""


def _update_converted(handles: list[Tensor], group_name: str | None) -> None:
    update_converted([_object_of(handle)() for handle in handles], _compat.group_named(group_name))


_forward.register_autograd(_differentiate, setup_context=_remember)
_finish = effect("finish", _wait_for, lambda _: None)
_update_scales = effect("update_scales", _update_converted, lambda *_: None)


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Not traced, because torch 2.11 traces it as True under torch.compile too."""
    return torch.compiler.is_exporting()


def refuse_export() -> None:
    """These operators work only in the process that has the layers."""
    if _is_exporting():
        raise RuntimeError("distfp8's layers need torch.export's default, strict=False")


def compiled_chain(
    chain_tensors: ChainTensors,
    norm: Norm | None,
    layers: tuple[LinearStep | None, LinearStep | None],
    activation: Activation | None,
    input_shapes: list[list[int]],
    shape: list[int],
    dtype: torch.dtype,
    fp8_input: Tensor | None,
) -> Tensor:
    refuse_export()
    training, block, device = torch.is_grad_enabled(), traced_autocast.innermost(), chain_tensors.x.device
    tensors = chain_tensors.flat()
    needs = [training and tensor is not None and tensor.requires_grad for tensor in tensors]
    returned, anchor = [*needs[:FIRST_WEIGHT], any(needs[FIRST_WEIGHT:])], None
    prepared: list[Tensor | None] = []
    for step, size, position in zip(layers, input_shapes, (FIRST_WEIGHT, SECOND_WEIGHT), strict=True):
        if step is None:
            prepared.append(None)
            continue
        is_first = None if step.is_first_microbatch is None else bool(step.is_first_microbatch)
        counts = step.counts
        if not (counts is None or isinstance(counts, Tensor)):
            counts = torch.tensor(counts, device="cpu")
        options = is_first, step.fuse_wgrad, step.delay_wgrad, counts, block
        prepared.append(_prepare(step.state.handle, size, device, dtype, training, *options))
        stays_out = step.delay_wgrad or (
            step.fuse_wgrad and not any(hasattr(part, "grad_added_to_main_grad") for part in step.weight)
        )
        if stays_out and returned[position]:
            # The compiler would drop a backward pass that returns no gradient, so the anchor gets one.
            returned[position], anchor = False, step.state.anchor
    flags = [False, False] if norm is None else [norm.rms, norm.zero_centered]
    flags += [False, False] if activation is None else [activation.gated, activation.saves_fp8]
    rows = 1
    for extent in shape[:-1]:
        rows = rows * extent
    y, ran = _forward(
        [tensor for tensor in tensors if tensor is not None],
        anchor,
        *prepared,
        [tensor is not None for tensor in tensors],
        needs,
        returned,
        chain.keeps_input(norm, layers[0] is not None, activation),
        None if norm is None else norm.eps,
        None if activation is None else activation.function,
        flags,
        (rows, shape[-1] if shape else 1),
        dtype,
        fp8_input,
        None,
    )
    if block != traced_autocast.OUTSIDE:
        _finish(ran)
    return y.view(shape)


def update_scales(states: list[LinearState], group: ProcessGroup | None) -> None:
    if states:
        _update_scales([state.handle for state in states], None if group is None else group.group_name)
