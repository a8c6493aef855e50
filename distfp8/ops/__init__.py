"""Small composable ops, and a `Sequential` that fuses them. docs/ops.md describes them."""

from distfp8.memory.offload import is_cpu_offload_enabled, mark_activation_offload
from distfp8.ops.basic.activation import (
    GEGLU,
    GELU,
    GLU,
    QGEGLU,
    QGELU,
    ReGLU,
    ReLU,
    SiLU,
    SReGLU,
    SReLU,
    SwiGLU,
)
from distfp8.ops.basic.add_extra_input import AddExtraInput
from distfp8.ops.basic.basic_linear import BasicLinear
from distfp8.ops.basic.bias import Bias
from distfp8.ops.basic.collectives import AllGather, AllReduce, ReduceScatter
from distfp8.ops.basic.constant_scale import ConstantScale
from distfp8.ops.basic.dropout import Dropout
from distfp8.ops.basic.identity import Identity
from distfp8.ops.basic.l2normalization import L2Normalization
from distfp8.ops.basic.make_extra_output import MakeExtraOutput
from distfp8.ops.basic.norm import LayerNorm, RMSNorm
from distfp8.ops.basic.quantize import Quantize
from distfp8.ops.basic.reshape import Reshape
from distfp8.ops.fuser import register_forward_fusion
from distfp8.ops.fusions import FusedOperation
from distfp8.ops.linear import Linear
from distfp8.ops.operation import BasicOperation
from distfp8.ops.sequential import Sequential

__all__ = [
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "AddExtraInput",
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "BasicOperation",
    "Bias",
    "ConstantScale",
    "Dropout",
    "FusedOperation",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "Linear",
    "MakeExtraOutput",
    "Quantize",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "ReduceScatter",
    "Reshape",
    "SReGLU",
    "SReLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
    "is_cpu_offload_enabled",
    "mark_activation_offload",
    "register_forward_fusion",
]
