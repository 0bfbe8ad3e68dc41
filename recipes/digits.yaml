version: 1
description: A small CNN on scikit-learn's 8x8 digits. No download.
model: qat_recipes.models:digits_cnn
data: qat_recipes.digits:load
batch_size: 32
float:
  epochs: 12
  lr: 3e-3
qat:
  tune: true
  epochs: 4
  lr: 3e-4
  freeze_epochs: 1
quantization:
  target: portable
