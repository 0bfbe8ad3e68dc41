"""Continues a text with the file of `qat run char_lstm`, one character a call, on LiteRT alone.

python stream.py runs/char_lstm/model.tflite "ROMEO:"
"""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter

path, prompt = sys.argv[1:]
interpreter = Interpreter(path)
step = interpreter.get_signature_runner()
scale, _ = step.get_output_details()["output_0"]["quantization"]
token_type = step.get_input_details()["tokens"]["dtype"]

# A sequence starts with every state at its zero point.
states = {
    name: np.full(detail["shape"], detail["quantization"][1], detail["dtype"])
    for name, detail in step.get_input_details().items()
    if name != "tokens"
}
text, random = bytearray(prompt, "ascii"), np.random.default_rng(0)
for position in range(len(text) + 199):
    outputs = step(tokens=np.array([[text[position]]], token_type), **states)
    states = {name: outputs[f"next_{name}"] for name in states}
    if position == len(text) - 1:
        logits = scale * outputs["output_0"].ravel()
        text.append(np.argmax(logits + 0.7 * random.gumbel(size=logits.shape)))
print(text.decode())
