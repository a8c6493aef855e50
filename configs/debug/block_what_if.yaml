# Would finer scales lose less? Each prefix is a recipe, and `_columnwise` is the copy for the second GEMM.
finer_scales:
  enabled: true
  layers:
    layer_types: [all]
  transformer_engine:
    LogFp8TensorStats:
      enabled: true
      tensors: [activation, gradient]
      stats:
        - underflows%
        - fp8_rowwise_scaling_underflows%
        - fp8_rowwise_scaling_underflows%_columnwise
        - fp8_block_scaling_underflows%
        - fp8_block_scaling_underflows%_columnwise
        - mxfp8_underflows%
        - mxfp8_underflows%_columnwise
      freq: 10
