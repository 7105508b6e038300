backward_in_high_precision:
  enabled: true
  layers:
    layer_types: [qkv, fc2]
  transformer_engine:
    DisableFP8GEMM: {enabled: true, gemms: [dgrad, wgrad]}
