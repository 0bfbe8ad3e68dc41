"""Post-training quantization of a pretrained sentiment classifier. Needs transformers.

python distilbert.py sentences.txt    # one a line, like those that the device will see
"""

import sys
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qat

name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
model, tokenizer = (
    AutoModelForSequenceClassification.from_pretrained(name),
    AutoTokenizer.from_pretrained(name),
)
lines = Path(sys.argv[1]).read_text(encoding="utf-8-sig").splitlines()
options = {
    "padding": "max_length",
    "truncation": True,
    "max_length": 32,
    "return_token_type_ids": False,
}
batches = [
    tokenizer(lines[i : i + 16], return_tensors="pt", **options) for i in range(0, len(lines), 16)
]

qat.prepare(model, config=qat.Config(activations="int16"))
qat.calibrate(model, batches)
print(qat.export(model, "distilbert.tflite"))  # takes input_ids and attention_mask
print(qat.verify(model, "distilbert.tflite", batches[:1]))
