"""The FP8 debugger: changes precision and logs statistics, by a config and without touching the model."""

from distfp8.debug.api import (
    end_debug,
    infer_and_assign_layer_names,
    initialize,
    initialize_training_step,
    inspect_tensor,
    log_message,
    log_scalar,
    set_tensor_reduction_group,
    step,
)
from distfp8.debug.features.registry import register_feature
from distfp8.debug.output.reader import read_log

__all__ = [
    "end_debug",
    "infer_and_assign_layer_names",
    "initialize",
    "initialize_training_step",
    "inspect_tensor",
    "log_message",
    "log_scalar",
    "read_log",
    "register_feature",
    "set_tensor_reduction_group",
    "step",
]
