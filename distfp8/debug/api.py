"""The debugger's public calls."""

import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.config_files import did_you_mean
from distfp8.debug import agreement, world
from distfp8.debug.config.targets import TENSORS
from distfp8.debug.features import registry
from distfp8.debug.observed_tensor import ObservedTensor
from distfp8.debug.sections import ConfigSource, load_config, read_config
from distfp8.debug.session import Session
from distfp8.debug.stats.stat_names import SCALAR, Source, Stat
from distfp8.debug.user_tensors import with_copies
from distfp8.linear import hooks
from distfp8.nn.module import Fp8Module
from distfp8.parallel.layout import checked_group
from distfp8.quantization.quantizers import Quantizer
from distfp8.quantization.tensor import Float8Tensor, plain

PathLike = str | os.PathLike[str]

_session: Session | None = None


def _active() -> Session:
    if _session is None:
        raise ValueError("the debugger is not running: call distfp8.debug.initialize first")
    return _session


def _checked_step(step: int) -> int:
    if not isinstance(step, int) or step < 0:
        raise ValueError(f"a training step is an integer from 0, not {step!r}")
    return step


def initialize(
    config_file: ConfigSource = "",
    feature_dirs: PathLike | Iterable[PathLike] | None = None,
    statistics_logger: Any = None,
    log_dir: PathLike = ".",
    init_training_step: int = 0,
    tb_writer: Any = None,
    default_logging_enabled: bool = False,
) -> None:
    """Starts the debugger. Call it on every rank with the same config, a path or a dict, which is checked.

    `tb_writer.add_scalar` and `statistics_logger.log_scalar` get (name, value, step) on the ranks that pass
    them. Either replaces the text form of the log unless `default_logging_enabled`; `stats.jsonl` stays.
    """
    global _session
    if _session is not None:
        raise ValueError("the debugger is already running: call distfp8.debug.end_debug first")
    ranks = list(range(world.size()))
    try:
        registry.load_directories(
            [feature_dirs] if isinstance(feature_dirs, str | os.PathLike) else feature_dirs or []
        )
        document = read_config(config_file)
        sections, description = load_config(document), agreement.describe(document)
        folder, first_step = Path(log_dir).absolute(), _checked_step(init_training_step)
        sinks = {} if tb_writer is None else {"tb_writer": tb_writer.add_scalar}
        sinks |= {} if statistics_logger is None else {"statistics_logger": statistics_logger.log_scalar}
    except Exception as error:
        agreement.report_failure(error, "debug.initialize", ranks)
        raise
    agreement.check_agreement(description, first_step, "debug.initialize", ranks)
    _session = Session(sections, description, folder, first_step, sinks, default_logging_enabled or not sinks)
    hooks.install(_session.hook)


def step() -> None:
    """Ends a training step and logs it. All ranks call it; without `initialize` it does nothing."""
    if _session is not None:
        _session.end_step()


def initialize_training_step(step: int) -> None:
    """Sets the number of the next step, as on resuming. The log keeps what came before it."""
    _active().step = _checked_step(step)


def end_debug() -> None:
    """Stops the debugger, and drops what no `step` has logged. It takes no collective."""
    global _session
    session, _session = _session, None
    hooks.install(None)
    if session is not None:
        session.close()


def set_tensor_reduction_group(group: ProcessGroup | None) -> None:
    """Describes each layer by one group only: the one that has the layer's lowest rank. None means all."""
    checked_group(group, "group")
    _active().exchange.reduction_group = group


def log_message(
    msg: str, layer_name: str | None = None, level: int = logging.INFO, extra_cachable_args: Any = None
) -> None:
    """Adds a line to the message log, once for each call site, layer and `extra_cachable_args`."""
    caller = sys._getframe(1)
    key = (caller.f_code.co_filename, caller.f_lineno, repr(extra_cachable_args))
    _active().messages.log(level, str(msg), layer_name, key)


def log_scalar(layer_name: str, tensor_name: str, stat: str, value: float | Tensor) -> None:
    """Logs a number of your own: its mean over this step's calls and over the ranks."""
    session, number = _active(), torch.as_tensor(value).detach().float()
    if number.numel() != 1:
        raise ValueError(f"log_scalar takes one number, not shape {tuple(number.shape)}")
    layer, expert = session.owner_named(layer_name)
    observed = ObservedTensor(layer, tensor_name, session.step, number, expert=expert)
    session.collector.observe(observed, [Stat(Source("ordinary", prefix=stat), SCALAR)])


def inspect_tensor(
    layer_name: str,
    tensor_name: str,
    tensor: Tensor,
    *,
    iteration: int | None = None,
    tp_group: ProcessGroup | None = None,
    quantizer: Quantizer | None = None,
    rowwise_quantized_tensor: Float8Tensor | None = None,
    columnwise_quantized_tensor: Float8Tensor | None = None,
) -> None:
    """Shows a tensor to the features that watch `layer_name` and `tensor_name`, whatever their schedule.

    Ranks count as holding different parts, except that a "weight" is split only over `tp_group`.
    """
    session = _active()
    layer, expert = session.owner_named(layer_name)
    watches = [watch for watch in session.rules_for(layer).watches if watch.tensor == tensor_name]
    if tensor_name not in (*TENSORS, *session.watched_tensors):
        raise ValueError(f"unknown tensor {tensor_name!r}; {did_you_mean(tensor_name, TENSORS)}")
    if not watches:
        return
    tensor = plain(tensor.detach())
    at = session.step if iteration is None else _checked_step(iteration)
    observed = ObservedTensor(
        layer, tensor_name, at, tensor, checked_group(tp_group, "tp_group"), expert=expert
    )
    observed = with_copies(observed, quantizer, rowwise_quantized_tensor, columnwise_quantized_tensor)
    session.observe([observed], watches, owner=layer_name)


def infer_and_assign_layer_names(model: nn.Module | Iterable[nn.Module]) -> None:
    """Names each unnamed layer `model.<its path>`. A child of a ModuleList may give its `layer_number`."""
    for root in [model] if isinstance(model, nn.Module) else model:
        _assign_names(root, "model")


def _assign_names(module: nn.Module, path: str) -> None:
    if isinstance(module, Fp8Module) and not module._is_named():
        module.name = path
    for attribute, child in module.named_children():
        number = getattr(child, "layer_number", None) if isinstance(module, nn.ModuleList) else None
        _assign_names(child, f"{path}.{attribute if number is None else number}")
