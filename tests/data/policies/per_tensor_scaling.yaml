current_scaling_in_one_mlp:
  enabled: true
  layers: {layer_numbers: [1], layer_types: [fc1, fc2]}
  transformer_engine:
    DisableFP8GEMM: {enabled: true, gemms: [wgrad]}
    PerTensorScaling:
      enabled: true
      gemms_struct:
        - {gemm: fprop, tensors_struct: [{tensor: activation}, {tensor: weight}]}
        - {gemm: dgrad, tensors_struct: [{tensor: gradient}]}
