"""Post-training quantization of a pretrained ResNet-18. Needs timm.

python resnet.py photo.jpg ...    # a few hundred, like those that the device will see
"""

import sys

import timm
import torch
from PIL import Image

import qat

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = torch.stack([transform(Image.open(path).convert("RGB")) for path in sys.argv[1:]])

qat.prepare(model)
qat.calibrate(model, images.split(16))
print(qat.export(model, "resnet18.tflite", channels_last=True))
print(qat.verify(model, "resnet18.tflite", [images[:2]]))
