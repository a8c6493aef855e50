"""The fused function in a compiled graph. Importing this module imports the compiler.

The graph holds operators that run the very passes of eager mode, and knows only the shapes of their results.
So recipes, caches, delayed scales and the debugger work unchanged, and none of them causes a recompilation.
Decisions and saved operands go from one operator to the next on handles.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.compile.compiler_state import handle_to, object_of
from distfp8.compile.effects import TAGS, effect
from distfp8.linear import chain
from distfp8.linear.chain import FIRST_WEIGHT, SECOND_WEIGHT, Activation, Chain, Kept, Layer, Norm, X
from distfp8.linear.state import LinearState, update_converted
from distfp8.linear.steps import LinearStep
from distfp8.memory.offload import note_compiled_layer
from distfp8.scaling import traced_context


@dataclasses.dataclass
class _Begun:
    layer: Layer
    has_run: bool = False

    def next_run(self) -> Layer:
        state, call = self.layer
        is_replay, self.has_run = self.has_run, True
        return Layer(state, dataclasses.replace(call, is_replay=True)) if is_replay else self.layer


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


def _spread(given: Sequence[Tensor], present: Sequence[bool]) -> list[Any]:
    """A chain's list of tensors, with None where `present` says so."""
    remaining = iter(given)
    return [next(remaining) if is_present else None for is_present in present]


def _restore_weights(steps: Chain, tensors: list[Any], in_backward: bool) -> None:
    for layer, position in ((steps.first, FIRST_WEIGHT), (steps.second, SECOND_WEIGHT)):
        if layer is not None and in_backward and layer.call.fuses_wgrad:
            # The graph may hand in an alias of the Parameter, without its `main_grad`.
            tensors[position] = layer.state.parameter()
        elif layer is not None and layer.state.source is not None and tensors[position].dim() == 1:
            # Of a placeholder, an operator gets only the handle.
            tensors[position] = layer.state.source.placeholder(tensors[position].dtype)


def _unshared(kept: Kept, given: Sequence[Tensor]) -> Kept:
    """The graph reuses the memory of whatever it thinks is dead. It hands the weights in again."""
    storages = [tensor.untyped_storage() for tensor in given]
    changes = {
        name: None if name.endswith("weight") else operand.clone()
        for name, operand in zip(kept._fields, kept, strict=True)
        if isinstance(operand, Tensor) and any(operand.untyped_storage() is storage for storage in storages)
    }
    return kept._replace(**changes)


def _decide(
    handle: Tensor,
    shape: Sequence[int],
    where: torch.device,
    dtype: torch.dtype,
    is_first_microbatch: bool | None,
    fuse_wgrad: bool,
    grad_enabled: bool,
    block: int,
) -> Tensor:
    """An effect is never recomputed, so a checkpoint inside the graph hands the same handle in again."""
    state, scope = _object_of(handle)(), traced_context.scope_of(block)
    call = state.begin(torch.Size(shape), where, dtype, is_first_microbatch, fuse_wgrad, grad_enabled, scope)
    if call.memo is None and grad_enabled:
        call.memo = {}
    return handle_to(_Begun(Layer(state, call)))


_begin = effect("begin", _decide, _blank_handle)


@torch.library.custom_op("distfp8::forward", mutates_args=(), tags=TAGS)
def _forward(
    given: list[Tensor],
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
) -> tuple[Tensor, Tensor]:
    norm = None if eps is None else Norm(eps, flags[0], flags[1])
    activation = None if function is None else Activation(function, flags[2], flags[3])
    layers = [None if begun is None else _object_of(begun).next_run() for begun in (first, second)]
    steps, tensors = Chain(norm, layers[0], activation, layers[1], dtype), _spread(given, present)
    _restore_weights(steps, tensors, in_backward=False)
    if any(needs):
        note_compiled_layer()
    with torch.no_grad():
        y, kept = chain.forward(steps, tensors, needs if any(needs) else None)
        ran = (steps.for_backward(), _unshared(kept, given)) if any(needs) else ()
    return y.contiguous(), handle_to(ran)


@_forward.register_fake
def _(given: list[Tensor], *others: Any) -> tuple[Tensor, Tensor]:
    return given[X].new_empty(others[-2], dtype=others[-1]), _blank_handle()


_DTYPES = [None, torch.float32, torch.bfloat16, torch.float16, torch.float64]


@torch.library.custom_op("distfp8::backward", mutates_args=(), tags=TAGS)
def _backward(
    ran: Tensor,
    dy: Tensor,
    given: list[Tensor],
    present: Sequence[bool],
    needs: Sequence[bool],
    dtype_codes: Sequence[int],
    shapes: Sequence[int],
) -> list[Tensor]:
    """`shapes` has (position, rows, cols) for each gradient to return, with -1 rows for a vector."""
    (steps, kept), tensors = _object_of(ran), _spread(given, present)
    dtypes = [_DTYPES[code] for code in dtype_codes]
    _restore_weights(steps, tensors, in_backward=True)
    with torch.no_grad():
        found: list[Any] = chain.backward(steps, tensors, dtypes, list(kept), dy, needs)
    gradients = [found[position].to(dtypes[position]).contiguous() for position in shapes[::3]]
    return [*gradients, torch.zeros(1, dtype=torch.float32, device="cpu")]


@_backward.register_fake
def _(
    ran: Tensor, dy: Tensor, given: Any, present: Any, needs: Any, dtype_codes: Any, shapes: Any
) -> list[Tensor]:
    gradients = [
        dy.new_empty(cols if rows == -1 else (rows, cols), dtype=_DTYPES[dtype_codes[position]])
        for position, rows, cols in zip(shapes[::3], shapes[1::3], shapes[2::3], strict=True)
    ]
    return [*gradients, torch.empty(1, dtype=torch.float32, device="cpu")]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    given, anchor, _, _, present, needs, returned, keeps_input = inputs[:8]
    tensors = _spread(given, present)
    read = [keeps_input, present[1], present[2], False, False, *present[SECOND_WEIGHT:]]
    ctx.save_for_backward(
        output[1], *(tensor for tensor, is_read in zip(tensors, read, strict=True) if is_read)
    )
    shapes: list[int] = []
    for position in range(FIRST_WEIGHT + 1):
        if returned[position]:
            parts = tensors[position:] if position == FIRST_WEIGHT else [tensors[position]]
            rows = -1 if parts[0].dim() == 1 else sum(part.shape[0] for part in parts)
            shapes += [position, rows, parts[0].shape[-1]]
    codes = [_DTYPES.index(None if tensor is None else tensor.dtype) for tensor in tensors]
    ctx.options, ctx.present, ctx.anchored = (read, needs, codes, shapes), present, anchor is not None


def _differentiate(ctx: Any, dy: Tensor, _: Any) -> tuple[Any, ...]:
    ran, *given = ctx.saved_tensors
    read, *_, shapes = ctx.options
    *gradients, for_anchor = _backward(ran, dy, given, *ctx.options)
    found = dict(zip(shapes[::3], gradients, strict=True))
    every = [found.get(position) for position in range(FIRST_WEIGHT)]
    every += chain.split_like(found.get(FIRST_WEIGHT), _spread(given, read)[FIRST_WEIGHT:])
    listed = [gradient for gradient, is_present in zip(every, ctx.present, strict=True) if is_present]
    return listed, for_anchor if ctx.anchored else None, *[None] * 11


def _wait_for(ran: Tensor) -> None:
    """Keeps a layer ahead of the scale update at the end of its `autocast`."""


def _update_converted(handles: list[Tensor], group_name: str | None) -> None:
    update_converted([_object_of(handle)() for handle in handles], traced_context.group_named(group_name))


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
    tensors: list[Any],
    norm: Norm | None,
    layers: tuple[LinearStep | None, LinearStep | None],
    activation: Activation | None,
    input_shapes: list[list[int]],
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    refuse_export()
    training, block, device = torch.is_grad_enabled(), traced_context.innermost(), tensors[X].device
    needs = [training and tensor is not None and tensor.requires_grad for tensor in tensors]
    returned, anchor = [*needs[:FIRST_WEIGHT], any(needs[FIRST_WEIGHT:])], None
    begun: list[Tensor | None] = []
    for step, size, position in zip(layers, input_shapes, (FIRST_WEIGHT, SECOND_WEIGHT), strict=True):
        if step is None:
            begun.append(None)
            continue
        is_first = None if step.is_first_microbatch is None else bool(step.is_first_microbatch)
        begun.append(
            _begin(step.state.handle, size, device, dtype, is_first, step.fuse_wgrad, training, block)
        )
        if step.fuse_wgrad and returned[position] and not hasattr(step.weight[0], "grad_added_to_main_grad"):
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
        *begun,
        [tensor is not None for tensor in tensors],
        needs,
        returned,
        chain.keeps_input(norm, layers[0] is not None, activation),
        None if norm is None else norm.eps,
        None if activation is None else activation.function,
        flags,
        (rows, shape[-1] if shape else 1),
        dtype,
    )
    if block != traced_context.OUTSIDE:
        _finish(ran)
    return y.view(shape)


def update_scales(states: list[LinearState], group: ProcessGroup | None) -> None:
    if states:
        _update_scales([state.handle for state in states], None if group is None else group.group_name)
