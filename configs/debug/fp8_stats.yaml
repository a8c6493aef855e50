# What the casts lose, and what they would lose under current scaling. `distfp8 report` ranks layers by these.
fp8_stats:
  enabled: true
  layers:
    layer_types: [all]
  transformer_engine:
    LogFp8TensorStats:
      enabled: true
      tensors: [activation, weight, gradient]
      stats: [underflows%, overflows%, mse, scale_inv_max, fp8_current_scaling_underflows%, fp8_current_scaling_mse]
      freq: 10
    LogTensorStats:
      enabled: true
      tensors: [activation, weight, gradient]
      stats: [mean, std, cur_amax, nan_count, inf_count]
      freq: 10
