"""The GPU back end: Triton kernels and cuBLAS. Signatures match `distfp8_kernels.reference`."""

from distfp8_kernels.gpu.absolute_max import amax
from distfp8_kernels.gpu.block_cast import block_amax, cast_blocks
from distfp8_kernels.gpu.cast_transpose import cast, transpose
from distfp8_kernels.gpu.gemm_routes import gemm
from distfp8_kernels.gpu.launcher import INTERPRETED
from distfp8_kernels.gpu.scale_update import update_scales
from distfp8_kernels.gpu.statistics import fp8_statistics, statistics

__all__ = [
    "INTERPRETED",
    "amax",
    "block_amax",
    "cast",
    "cast_blocks",
    "fp8_statistics",
    "gemm",
    "statistics",
    "transpose",
    "update_scales",
]
