"""One parameter's AdamW state, as it is kept and as it is saved. docs/formats.md describes the second."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distfp8.parallel.distributed_tensors import is_dtensor, plain_local
from distfp8.quantization.weight import Float8Weight
from distfp8_kernels import optimizer_formats as formats
from distfp8_kernels.optimizer_formats import Moment

State = dict[str, Tensor]

MOMENT_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.uint8}
MOMENTS = ("exp_avg", "exp_avg_sq")
_EXPONENTS = "{}_exponents"
# Half of the random bits' range, which rounds to nearest.
_NEAREST = 2**15
_NO_MASTER = (
    "the optimizer's state has the masters of FP8 or fp16 weights, which this model does not have. Training "
    "goes on from the model's own values, which may be the rounded ones."
)


def _dtypes(parameter: Tensor, group: Mapping[str, Any]) -> dict[str, torch.dtype]:
    """Of the state that has the parameter's shape."""
    dtypes = dict.fromkeys(MOMENTS, MOMENT_DTYPES[group["moments"]])
    if parameter.dtype == torch.bfloat16 and group["master_weights"]:
        dtypes["remainder"] = torch.int16
    if parameter.dtype == torch.float16:
        dtypes["master"] = torch.float32
    elif isinstance(parameter, Float8Weight):
        dtypes["master"] = parameter.dtype
    return dtypes


def fits(state: State, parameter: Tensor, group: Mapping[str, Any]) -> bool:
    """Whether the kernels can take it. A move, a new dtype or a new setting may have come between."""
    local, dtypes = plain_local(parameter), _dtypes(parameter, group)
    expected = {name: (dtype, local.shape) for name, dtype in dtypes.items()}
    expected["step"] = torch.float32, torch.Size()
    for name in MOMENTS if group["moments"] == "fp8" else ():
        expected[_EXPONENTS.format(name)] = torch.uint8, torch.Size([formats.blocks_of(local.numel())])
    if state.keys() != expected.keys():
        return False
    for name, form in expected.items():
        held = plain_local(state[name])
        if (held.dtype, held.shape) != form or held.device != local.device or not held.is_contiguous():
            return False
    return True


def moment(state: State, name: str) -> Moment:
    return Moment(plain_local(state[name]), state.get(_EXPONENTS.format(name)))


def _like(parameter: Tensor, dtype: torch.dtype, values: Tensor | None = None) -> Tensor:
    """Shaped and split as the parameter is."""
    result = torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
    if values is not None:
        plain_local(result).copy_(values.view(plain_local(result).shape))
    return result


def saved(state: State, on_host: bool = False) -> State:
    """FP8 moments become bf16, which holds them exactly, and which any tool can split anew.

    They go to the host, so that saving needs no more of the device. A DTensor does so only if `on_host`,
    because torch's tools expect it beside the others.
    """
    result = dict(state)
    if not on_host and is_dtensor(state.get("remainder")):
        result["remainder"] = state["remainder"].int()  # No collective takes int16.
    for name in MOMENTS:
        if result.pop(_EXPONENTS.format(name), None) is not None:
            values = formats.decode_moment(moment(state, name), name == MOMENTS[0])
            decoded = _like(state[name], torch.bfloat16, values)
            result[name] = decoded.cpu() if on_host or not is_dtensor(decoded) else decoded
    return result


def _check(stored: Mapping[str, Any], parameter: Tensor) -> None:
    name = f"the saved state of a parameter of shape {tuple(parameter.shape)}"
    if missing := [key for key in ("step", *MOMENTS) if key not in stored]:
        raise ValueError(f"{name} is not AdamW's: it has no {missing[0]}")
    if unknown := sorted(set(stored) - {"step", "remainder", "master", *MOMENTS}):
        raise ValueError(f"{name} has {unknown[0]}, which this optimizer would lose")
    for key in stored.keys() - {"step"}:
        if plain_local(stored[key]).shape != plain_local(parameter).shape:
            raise ValueError(
                f"{name} has an {key} of shape {tuple(stored[key].shape)}, or is split otherwise"
            )
        if stored[key].is_floating_point() == (key == "remainder"):
            raise ValueError(f"{name} has an {key} of {stored[key].dtype}")


def loaded(stored: Mapping[str, Any], parameter: Tensor, group: Mapping[str, Any]) -> State:
    """In the group's formats, from what `saved` or torch's AdamW gave. From nothing, a new state."""
    local, dtypes = plain_local(parameter).detach(), _dtypes(parameter, group)
    if stored:
        _check(stored, parameter)
    if "master" in stored and "master" not in dtypes:
        warnings.warn(_NO_MASTER, stacklevel=1)
    step = torch.as_tensor(
        stored.get("step", 0), dtype=torch.float32, device="cpu" if stored else local.device
    )
    state = {"step": step.to(local.device).reshape(()).clone()}
    is_nonzero = None
    for name, dtype in dtypes.items():
        value = stored.get(name)
        if value is None and name == "master":
            # A load may yet fail, and must leave the weight its values.
            takes = isinstance(parameter, Float8Weight) and not stored
            state[name] = _like(parameter, dtype, parameter.take_master() if takes else local.clone())  # type: ignore[attr-defined]
        elif value is None:
            state[name] = _like(parameter, dtype)
        elif value.dtype == dtype and value.device == local.device and plain_local(value).is_contiguous():
            is_alike = is_dtensor(value) == is_dtensor(parameter)
            state[name] = value if is_alike else _like(parameter, dtype, plain_local(value))
        else:
            values = plain_local(value).to(local.device).reshape(-1)
            if dtype == torch.uint8:
                is_positive = None if is_nonzero is None else is_nonzero | (values != 0)
                is_nonzero = values != 0
                values, exponents = formats.encode_moment(values.float(), _NEAREST, is_positive)
                state[_EXPONENTS.format(name)] = exponents  # type: ignore[assignment]
            state[name] = _like(parameter, dtype, values)
        if value is None and dtype == torch.uint8:
            state[_EXPONENTS.format(name)] = local.new_zeros(formats.blocks_of(local.numel()), dtype=dtype)
    return state
