# The weight gradients of fc2 in high precision.
exact_wgrad:
  enabled: true
  layers:
    layer_types: [fc2]
  transformer_engine:
    DisableFP8GEMM:
      enabled: true
      gemms: [wgrad]
