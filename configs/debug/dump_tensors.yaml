# Saves one layer's tensors at steps 0, 100 and 101.
dump:
  enabled: true
  layers:
    exact_layer_names: [layers.0.layernorm_mlp.fc2]
  transformer_engine:
    DumpTensors:
      enabled: true
      tensors: [activation, gradient]
      high_precision_tensor: true
      quantized_tensor: true
      start_end_list: [[0, 0], [100, 101]]
