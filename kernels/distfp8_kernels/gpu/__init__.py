"""The GPU back end: Triton kernels and cuBLAS. Signatures match those of the references.

The casts take producers as well as tensors.
"""

from distfp8_kernels.gpu.absolute_max import amax
from distfp8_kernels.gpu.block_cast import block_amax, cast_blocks
from distfp8_kernels.gpu.cast_transpose import cast, transpose
from distfp8_kernels.gpu.gemm_routes import gemm
from distfp8_kernels.gpu.high_precision import materialize
from distfp8_kernels.gpu.launcher import INTERPRETED
from distfp8_kernels.gpu.norm_gradients import norm_backward
from distfp8_kernels.gpu.partial_sums import add_up
from distfp8_kernels.gpu.scale_update import update_scales
from distfp8_kernels.gpu.statistics import fp8_statistics, statistics
