early_layers:
  enabled: true
  layers: {layer_numbers: [1, 3]}
  transformer_engine:
    LogTensorStats:
      <<: &window {start_step: 100, end_step: 500}
      enabled: true
      tensors: [activation]
      stats: [cur_amax, dynamic_range]
      freq: 2
    LogFp8TensorStats:
      {<<: *window, enabled: true, tensors: [gradient], stats: [underflows%], freq: 5}
  LogTensorStats:
    {<<: *window, enabled: true, tensors: [activation], stats: [mean, std, l1_norm, l2_norm], freq: 1}

late_layers:
  enabled: true
  layers: {layer_numbers: [6, 7]}
  transformer_engine:
    LogTensorStats:
      enabled: true
      tensors_struct:
        - {<<: *window, tensor: activation, stats: [cur_amax, dynamic_range, mean, std, l1_norm], freq: 2}
        - {<<: *window, tensor: weight, stats: [mean, std, l1_norm, min, max], freq: 5}

every_step:
  enabled: true
  layers: {layer_numbers: [5]}
  transformer_engine:
    LogTensorStats:
      {enabled: true, tensors: [activation], stats: [cur_amax, dynamic_range, mean, std, l1_norm]}
    LogFp8TensorStats: {enabled: true, tensors: [activation], stats: [underflows%]}
