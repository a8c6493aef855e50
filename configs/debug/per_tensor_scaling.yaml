# In place of delayed or static scales, the MLPs' activations and gradients take their scales from themselves.
current_scales:
  enabled: true
  layers:
    layer_name_regex_pattern: 'mlp\.fc[12]$'
  transformer_engine:
    PerTensorScaling:
      enabled: true
      gemms: [fprop, dgrad, wgrad]
      tensors: [activation, gradient]
