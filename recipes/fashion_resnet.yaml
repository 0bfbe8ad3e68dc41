version: 1
description: MLPerf Tiny's ResNet-8 on Fashion-MNIST. Needs --data.
model: qat_recipes.models:resnet8
data: qat_recipes.fashion_mnist:load
data_args:
  limit: 20000  # of 55,000, for two cores; 0 takes all
batch_size: 64
float:
  epochs: 8
  lr: 5e-3
  weight_decay: 5e-2
qat:
  tune: true
  epochs: 1
  lr: 3e-4
  freeze_epochs: 0
quantization:
  target: portable
