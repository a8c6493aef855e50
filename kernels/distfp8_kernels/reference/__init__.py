"""What each kernel computes, in plain PyTorch. CPU ranks run this, and small layers pay for each op."""

from distfp8_kernels.reference import adamw, multi_cast
from distfp8_kernels.reference.casts import (
    amax,
    block_amax,
    cast,
    cast_blocks,
    cast_in_blocks,
    dequantize,
    rolled,
    scale_from_amax,
    scale_inv_from_amax,
    transpose,
    update_scales,
)
from distfp8_kernels.reference.grouped import (
    cast_groups,
    group_amax,
    group_column_sums,
    grouped_gemm,
    grouped_mm,
)
from distfp8_kernels.reference.matmul import gemm
from distfp8_kernels.reference.producers import add_up, materialize, norm_backward
from distfp8_kernels.reference.tensor_statistics import fp8_statistics, statistics
