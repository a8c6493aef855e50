"""Turns a list of modules into the steps that run, and runs them.

The steps are found anew on every call. So a hook or an edit counts at once, and the compiler, which traces
this too, guards on all that they depend on.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from distfp8._compat import hooks_on
from distfp8.ops.fusions import fuse_linear_chains, fuse_residual_adds, unfused
from distfp8.ops.operation import BasicOperation, Operation

Fusion = Callable[[list[Any]], Sequence[Any]]

_fusions: OrderedDict[int, Fusion] = OrderedDict()


def register_forward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> RemovableHandle:
    """Adds a function that takes a list of ops and returns it with runs replaced by `FusedOperation`s.

    It sees the results of the fusions before it; `prepend` puts it first. `remove()` the result to undo this.
    """
    if not callable(op_fusion_func):
        raise TypeError(f"a fusion is a function of a list of ops, not {op_fusion_func!r}")
    handle = RemovableHandle(_fusions)
    _fusions[handle.id] = op_fusion_func
    _fusions.move_to_end(handle.id, last=not prepend)
    return handle


register_forward_fusion(fuse_linear_chains)
register_forward_fusion(fuse_residual_adds)


def _fuse(ops: list[Any]) -> list[Any]:
    steps = ops
    for fusion in _fusions.values() if ops else ():
        result = fusion(list(steps))
        found = unfused(result) if isinstance(result, list | tuple) else []
        if len(found) != len(ops) or any(a is not b for a, b in zip(found, ops, strict=True)):
            raise ValueError(
                f"the fusion {getattr(fusion, '__name__', fusion)} must return all its ops in their order, "
                "each by itself or among the basic_ops of a FusedOperation"
            )
        steps = list(result)
    return steps


def plan(modules: Iterable[nn.Module]) -> list[Any]:
    """Modules and `FusedOperation`s. A module that must be called ends a run."""
    steps: list[Any] = []
    ops: list[Any] = []
    for module in modules:
        is_compound = isinstance(module, Operation) and not isinstance(module, BasicOperation)
        is_opened = is_compound and module._is_as_defined and not any(hooks_on(module))
        for op in module.basic_ops if is_opened else (module,):  # type: ignore[union-attr]
            # Calling it would do nothing but what its kind of op is known to do.
            if isinstance(op, Operation) and op._is_as_defined and not any(hooks_on(op)):
                ops.append(op)
            else:
                steps, ops = [*steps, *_fuse(ops), op], []
    return steps + _fuse(ops)


def run(modules: Iterable[nn.Module], x: Any, extra_inputs: Sequence[Tensor]) -> Any:
    extra_outputs: list[Tensor] = []
    used = 0
    for step in plan(modules):
        # A wrapper, such as torch.compile's, passes these attributes on.
        takes, gives = getattr(step, "num_extra_inputs", 0), getattr(step, "num_extra_outputs", 0)
        x = step(x, *extra_inputs[used : used + takes])
        used += takes
        if gives:
            if not isinstance(x, tuple | list) or len(x) != 1 + gives:
                raise ValueError(f"{type(step).__name__} must return its output and {gives} extra outputs")
            extra_outputs += x[1:]
            x = x[0]
    return (x, *extra_outputs) if extra_outputs else x
