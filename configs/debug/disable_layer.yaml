# The first block in high precision.
exact_first_block:
  enabled: true
  layers:
    layer_numbers: [0]
  transformer_engine:
    DisableFP8Layer:
      enabled: true
