# For GPT-2: bitparity inspect distilbert/distilgpt2 --policy examples/policy.yaml
attention:
  enabled: true
  layers:
    layer_types: [attn]
  transformer_engine:
    LogTensorStats:
      enabled: true
      tensors: [activation, gradient]
      stats: [cur_amax, std, dynamic_range]
    LogFp8TensorStats:
      enabled: true
      tensors: [activation, gradient]
      stats: [underflows%, mse]

mlp_weights_in_four_bits:
  enabled: true
  layers:
    layer_numbers: [1-4]
    layer_types: [mlp]
  transformer_engine:
    FakeQuant:
      enabled: true
      gemms: [fprop, dgrad]
      tensors: [weight]
      quant_format: nvfp4.te
