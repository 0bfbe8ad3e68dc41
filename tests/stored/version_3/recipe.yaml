version: 1
description: Every key.
model: qat_recipes.models:digits_cnn
model_args: {width: 4}
data: qat_recipes.digits:load
data_args: {}
task: classification
streaming: false
internal_states: false
seed: 3
batch_size: 128
device: cpu
float: {epochs: 2, lr: 2e-2, weight_decay: 0.1, clip_norm: 5}
qat:
  epochs: 3
  lr: 1e-3
  weight_decay: 0
  clip_norm: 1
  freeze_epochs: 1
  delay_epochs: 0
  distillation: 0.25
  temperature: 4
  tune: true
  tune_snr_db: 20
quantization: {weights: int4, rules: [{match: classifier, weights: int8}]}
