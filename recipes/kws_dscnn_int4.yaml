version: 1
description: kws_dscnn with int4 weights.
model: qat_recipes.models:ds_cnn
data: qat_recipes.spoken_digits:load
batch_size: 32
float:
  epochs: 30
  lr: 5e-3
  weight_decay: 5e-2
qat:
  tune: true
  epochs: 5
  lr: 2e-4
  freeze_epochs: 2
quantization:
  weights: int4
  target: portable
