version: 1
description: A streaming two-layer LSTM that predicts Shakespeare's next character. Needs --data.
model: qat_recipes.models:CharacterModel
data: qat_recipes.characters:load
task: language_model
streaming: true
batch_size: 32
float:
  epochs: 6
  lr: 8e-3
  weight_decay: 1e-1
  clip_norm: 1
qat:
  tune: true
  epochs: 1
  lr: 3e-4
  clip_norm: 1
  freeze_epochs: 0
quantization:
  target: portable
