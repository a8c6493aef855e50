# Rounds one operand of a GEMM and keeps the other exact, to see which of them matters.
one_at_a_time:
  enabled: true
  layers:
    layer_types: [fc1]
  transformer_engine:
    FakeQuant:
      enabled: true
      gemms_struct:
        - {gemm: fprop, tensors: [activation], quant_format: FP8E4M3}
        - {gemm: dgrad, tensors: [gradient], quant_format: FP8E5M2}
        - {gemm: wgrad, tensors: [activation], quant_format: MXFP8E4M3}
