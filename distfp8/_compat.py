"""Every private name of torch that distfp8 uses. tests/test_compat.py fails if the meaning of one changes.

What a layer asks in every call is bound to torch's C function, so that it costs no Python call.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.nn.modules import module as torch_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree, checkpoint

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C


def running_frames(*names: str) -> list[FrameType]:
    """Of the functions with these names, innermost first. For what torch and Megatron tell no other way."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in names:
            found.append(frame)
        frame = frame.f_back
    return found


# Tensors

assert_async = torch._assert_async
# Of `torch.nn.attention.varlen`, whose public function has no dropout, and other arguments in each release.
flash_attention = torch.ops.aten._flash_attention_forward
foreach_copy_, foreach_mul_ = torch._foreach_copy_, torch._foreach_mul_
foreach_maximum_, foreach_zero_ = torch._foreach_maximum_, torch._foreach_zero_
foreach_norm = torch.ops.aten._foreach_norm
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
base_of_view = operator.attrgetter("_base")

# Autograd

# The number of the running backward pass, or -1.
backward_id = _C._current_graph_task_id
running_node = _C._current_autograd_node
call_when_backward_ends = torch.autograd.Variable._execution_engine.queue_callback
# In a backward pass: whether it is a plain `backward()`, and whether it retains the graph.
wants_all_gradients = torch.autograd._is_checkpoint_valid
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
is_forward_ad_enabled = _C._is_fwd_grad_enabled
innermost_saved_tensors_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)


def will_run(node: Any) -> bool:
    """Whether the running backward pass wants the gradient that goes to `node`."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:
        return True  # torch refuses to answer for a leaf that `autograd.grad` was asked for.


def open_checkpoints() -> list[tuple[Any, object]]:
    """The non-reentrant ones, innermost first, each with the id of its recomputation, or None in forward."""
    pairs, found = [], []
    # torch shows only the top of the stack.
    while (pair := innermost_saved_tensors_hooks()) is not None:
        pairs.append(pair)
        _C._autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(pairs):
        _C._autograd._push_saved_tensors_default_hooks(*pair)
    for pack, _ in pairs:
        pack = inspect.unwrap(pack)
        if getattr(pack, "__module__", None) == checkpoint.__name__:
            cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
            if "target_frame_ref" in cells:
                found.append((cells["target_frame_ref"].cell_contents(), cells["gid"].cell_contents))
            elif "frame" in cells:
                found.append((cells["frame"].cell_contents, None))
    return found


# Dispatch

FakeTensor = torch._subclasses.FakeTensor
fake_mode = functools.partial(_C._get_dispatch_mode, _C._TorchDispatchModeKey.FAKE)
count_dispatch_modes = _C._len_torch_dispatch_stack
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
push_dispatch_mode, pop_dispatch_mode = _python_dispatch._push_mode, _python_dispatch._pop_mode
without_dispatch_modes = _python_dispatch._disable_current_modes
SELECTIVE_CHECKPOINT_MODES = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
TO_AND_PIN_MEMORY = torch.ops.aten._to_copy.default, torch.ops.aten._pin_memory.default
new_wrapper = Tensor._make_wrapper_subclass


class WrapperTensor(Tensor):
    """Has no memory of its own, and works through `__torch_dispatch__` alone. `new_wrapper` makes one."""

    __torch_function__ = _C._disabled_torch_function_impl

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that an operator changes."""
    written = []
    for position, argument in enumerate(func._schema.arguments if func._schema.is_mutable else ()):
        if argument.alias_info and argument.alias_info.is_write:
            written += tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))
    return written


# Modules

# The names under which torch.compile and activation checkpointing keep the module that they wrap.
WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module")
# The attribute that makes an instance of a tensor subclass an `nn.Parameter`.
IS_PARAMETER = "_is_param"
buffers = operator.attrgetter("_buffers")


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    """Not an `attrgetter`, which torch.compile cannot trace."""
    return module._forward_hooks


def hooks_on(module: nn.Module) -> tuple[Any, Any, Any]:
    """Whether other code sees a call's input or its gradient, its output, and the output's gradient."""
    is_wrapped = "forward" in module.__dict__ or module._compiled_call_impl is not None
    own = module._forward_pre_hooks or module._backward_hooks
    return (
        is_wrapped or own or torch_module._global_forward_pre_hooks or torch_module._global_backward_hooks,
        module._forward_hooks or torch_module._global_forward_hooks,
        module._backward_pre_hooks or torch_module._global_backward_pre_hooks,
    )


def lone_forward_pre_hooks(module: nn.Module) -> list[Any] | None:
    """Those of `module`. None if anything else sees its calls."""
    is_wrapped = "forward" in module.__dict__ or module._compiled_call_impl is not None
    on_all = torch_module._global_forward_pre_hooks or torch_module._global_backward_hooks
    if is_wrapped or on_all or module._backward_hooks or any(hooks_on(module)[1:]):
        return None
    return list(module._forward_pre_hooks.values())


# Distributed

functional_collectives = torch.ops._c10d_functional
set_group_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
ddp_parameters = operator.attrgetter("_module_parameters")
# A DTensor's attribute. Unlike `to_local()`, it is the tensor itself, and can be replaced.
LOCAL_TENSOR = "_local_tensor"
# The methods in which FSDP2 cuts a parameter, and fills up a short shard.
FSDP_SHARDING = ("_init_sharded_param", "reset_sharded_param")
# The function in which it moves a parameter to its device first.
FSDP_MOVING = "_move_states_to_device"
# What a `PipelineStage` without `input_args` runs its module in, in different releases of torch.
PIPELINE_SHAPE_INFERENCE = ("_shape_inference", "_forward_metadata_inference")
# What a `ZeroRedundancyOptimizer` makes its own optimizer in.
ZERO_BUILDS_OPTIMIZER = "_init_local_optimizer"


def group_named(name: Any) -> dist.ProcessGroup | None:
    return None if name is None else dist.distributed_c10d._resolve_process_group(name)


def active_ddp() -> DistributedDataParallel | None:
    """The one whose forward pass is running."""
    return DistributedDataParallel._active_ddp_module


def is_under_fsdp(module: nn.Module | None) -> bool:
    return module is not None and "_is_fsdp_managed_module" in module.__dict__


def _fsdp_records(module: nn.Module) -> tuple[Any, Any]:
    """FSDP2's group and its record of one parameter of `module`. Both are None if it has none."""
    for reference in _composable_state._module_state_mapping.values():
        state = reference()
        # torch 2.11 has at most one.
        for group in getattr(state, "_fsdp_param_groups", None) or [
            getattr(state, "_fsdp_param_group", None)
        ]:
            for parameter in group.fsdp_params if group else ():
                if parameter._module_info.module is module:
                    return group, parameter
    return None, None


def ranks_after_forward(module: nn.Module) -> int | None:
    """Over how many ranks FSDP2 shards the parameters of `module` between forward and backward, if at all."""
    parameter = _fsdp_records(module)[1]
    return parameter and getattr(parameter.post_forward_mesh_info, "shard_mesh_size", None)


def fsdp_has_gathered(module: nn.Module) -> bool:
    """Until then, FSDP2 still looks for a shard's own way to be gathered."""
    group = _fsdp_records(module)[0] if is_under_fsdp(module) else None
    return group is not None and group._reset_sharded_params


def is_split_only_by_fsdp(module: nn.Module) -> bool:
    """Whether its `forward` will see whole weights in place of the DTensors."""
    parameter = _fsdp_records(module)[1] if is_under_fsdp(module) else None
    return parameter is not None and not parameter.is_dtensor


def fsdp_param_dtype(module: nn.Module) -> torch.dtype | None:
    """What FSDP2 casts the parameters of `module` to for its `forward`, if anything."""
    parameter = _fsdp_records(module)[1] if is_under_fsdp(module) else None
    return parameter and parameter.mp_policy.param_dtype


def output_layouts_of(hook: Any) -> tuple[Any, ...]:
    """Those of the parallel style that made the forward hook. Empty for any other hook."""
    output_fn = inspect.getclosurevars(hook).nonlocals.get("output_fn") if inspect.isfunction(hook) else None
    layouts = next(iter(getattr(output_fn, "args", ())), None)
    return layouts if isinstance(layouts, tuple) else ()


def nvlinks(device: torch.device) -> list[int]:
    """How many lead from `device` to each visible GPU."""
    found = _C._distributed_c10d._detect_dma_connectivity(_C._autograd.DeviceType.CUDA, "nvlink")
    return found.matrix[device.index]


def symmetric_memory_pipelines() -> tuple[Callable[..., None], Callable[..., None]]:
    """An all-gather that feeds a consumer, and an all-to-all that a producer feeds."""
    from torch.distributed import _symmetric_memory as memory

    return memory._pipelined_all_gather_and_consume, memory._pipelined_produce_and_all2all


# The compiler

# Unlike `torch.compiler.disable`, this imports dynamo only when the function is called.
disable_dynamo = torch._disable_dynamo
ORDERED_EFFECT = torch._library.effects.EffectType.ORDERED
tracing_context = torch._guards.TracingContext.get
# The class of a compiled graph's autograd context, by name.
COMPILED_CONTEXT = "CompiledFunctionBackward"


def activation_memory_budget() -> float:
    return torch._functorch.config.activation_memory_budget


def never_compile_alone(function: F) -> F:
    """Dynamo may trace `function` as a part of its caller, but a call from eager code stays eager."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
