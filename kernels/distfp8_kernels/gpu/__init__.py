"""The GPU back end: Triton kernels and cuBLAS. Signatures match those of the references.

The casts take producers as well as tensors.
"""

from distfp8_kernels.gpu import adamw, cross_entropy, dropout
from distfp8_kernels.gpu.attention import rotary
from distfp8_kernels.gpu.casts import multi_cast, partial_exchange
from distfp8_kernels.gpu.casts.absolute_max import amax
from distfp8_kernels.gpu.casts.block_cast import block_amax, cast_blocks
from distfp8_kernels.gpu.casts.cast_transpose import cast, transpose
from distfp8_kernels.gpu.casts.group_cast import cast_groups, group_amax
from distfp8_kernels.gpu.casts.scale_update import update_scales
from distfp8_kernels.gpu.gemms.grouped_routes import grouped_gemm, grouped_mm
from distfp8_kernels.gpu.gemms.operands import dequantize
from distfp8_kernels.gpu.gemms.routes import gemm
from distfp8_kernels.gpu.producers.high_precision import materialize
from distfp8_kernels.gpu.producers.norm_gradients import norm_backward
from distfp8_kernels.gpu.producers.partial_sums import add_up, group_column_sums
from distfp8_kernels.gpu.runtime.launcher import INTERPRETED
from distfp8_kernels.gpu.statistics import fp8_statistics, statistics
