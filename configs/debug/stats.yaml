# Statistics of every layer's operands, every 10 steps.
stats:
  enabled: true
  layers:
    layer_types: [all]
  transformer_engine:
    LogTensorStats:
      enabled: true
      tensors: [activation, weight, gradient]
      stats: [min, max, mean, std, cur_amax, nan_count, inf_count]
      freq: 10
