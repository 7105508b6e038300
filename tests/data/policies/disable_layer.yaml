attention_in_high_precision:
  enabled: true
  layers: {layer_types: [qkv]}
  transformer_engine:
    DisableFP8Layer: {enabled: true}
