version: 1
description: kws_lstm with int4 weights.
model: qat_recipes.models:RecurrentSpotter
model_args:
  kind: LSTM
data: qat_recipes.spoken_digits:load
streaming: true
batch_size: 32
float:
  epochs: 30
  lr: 5e-3
  weight_decay: 5e-2
  clip_norm: 1
qat:
  tune: true
  epochs: 4
  lr: 1e-4
  clip_norm: 1
quantization:
  target: portable
  weights: int4
