rounding_in_one_mlp:
  enabled: true
  layers: {layer_numbers: [1], layer_types: [fc1, fc2]}
  transformer_engine:
    FakeQuant:
      enabled: true
      gemms: [fprop, dgrad]
      tensors_struct:
        - {tensor: activation, quant_format: FP8E4M3}
        - {tensor: gradient, quant_format: FP8E5M2}
