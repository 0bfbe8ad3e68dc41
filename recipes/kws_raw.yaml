version: 1
description: A causal CNN from raw samples of spoken digits, as one streaming file. Needs --data.
model: qat_recipes.models:CausalSpotter
data: qat_recipes.spoken_digits:load_raw
batch_size: 32
streaming: true
float:
  epochs: 30
  lr: 5e-3
  weight_decay: 5e-2
qat:
  tune: true
  epochs: 3
  lr: 1e-4
quantization:
  target: ethos_u  # portable, with no tables, which Vela would leave to the CPU
  range_estimator: minmax
