"""Styles for `parallelize_module` that gather in FP8."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Shard, parallel

from distfp8.nn.converted import ConvertedLinear
from distfp8.parallel.layout import Layout, checked_group


def _split_tokens(module: nn.Module, mesh: DeviceMesh, mode: str, placement: Placement, style: str) -> bool:
    """Gives `module` its layout, and tells whether `placement` splits tokens."""
    if not isinstance(module, ConvertedLinear):
        raise TypeError(
            f"distfp8.{style} is for layers that convert has made, not {type(module).__name__}: convert "
            f"the model first, or use torch's {style} for this layer"
        )
    dim = placement.dim if isinstance(placement, Shard) else -1
    group = checked_group(mesh.get_group(), "device_mesh")
    module._linear_state.identity.layout = Layout(mode, dim >= 0, group, max(dim, 0))
    return dim >= 0


class ColwiseParallel(parallel.ColwiseParallel):
    """torch's style, but an input that is split by tokens, such as `Shard(1)`, is gathered in FP8."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if _split_tokens(module, device_mesh, "column", self.input_layouts[0], "ColwiseParallel"):
            self.desired_input_layouts = self.input_layouts  # type: ignore[assignment]
        return super()._apply(module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """torch's style, but the gradient of an output that is split by tokens is gathered in FP8."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _split_tokens(module, device_mesh, "row", self.output_layouts[0], "RowwiseParallel")
        return super()._apply(module, device_mesh)
