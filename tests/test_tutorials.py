"""Each tutorial's own blocks run from top to bottom, and give the results that the page claims.

A page that needs a download names it in its first block. The tests put made-up data there.
"""

import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import qat
from qat.cli import main
from qat.tflite.c_array import method

PAGES = Path(__file__).parents[1] / "docs/tutorials"
# As much of TensorFlow Lite Micro as the page's C++ uses. `Invoke` gives recorded scores, and
# writes down the samples that it was given.
STAND_IN = """
#pragma once
#include <cstdint>
#include <cstdio>
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
#define TF_LITE_ENSURE_STATUS(status) if ((status) != kTfLiteOk) return kTfLiteError
struct TfLiteTensor {
  union { int16_t* i16; int8_t* int8; } data;
  struct { int zero_point; } params;
};
namespace tflite {
template <unsigned> struct MicroMutableOpResolver { METHODS };
inline const void* GetModel(const void* data) { return data; }
struct MicroAllocator { static MicroAllocator* Create(uint8_t*, size_t) { return nullptr; } };
struct MicroResourceVariables {
  static MicroResourceVariables* Create(MicroAllocator*, int) { return nullptr; }
};
class MicroInterpreter {
  int16_t samples[SAMPLES];
  int8_t scores[SCORES];
  TfLiteTensor in{}, out{};
  FILE *given = fopen("given", "wb"), *recorded = fopen("recorded", "rb");
 public:
  template <unsigned N>
  MicroInterpreter(const void*, MicroMutableOpResolver<N>&, MicroAllocator*,
                   MicroResourceVariables*) {}
  TfLiteStatus AllocateTensors() {
    in.data.i16 = samples, out.data.int8 = scores, out.params.zero_point = ZERO_POINT;
    return kTfLiteOk;
  }
  TfLiteTensor* input(size_t) { return &in; }
  TfLiteTensor* output(size_t) { return &out; }
  TfLiteStatus Invoke() {
    fwrite(samples, sizeof samples, 1, given);
    return fread(scores, sizeof scores, 1, recorded) ? kTfLiteOk : kTfLiteError;
  }
};
}
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    text = (PAGES / f"{page}.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_page(page, **settings):
    """The page's variables. `settings` replace those of its first block."""
    first, *rest = blocks(page, "python")
    names = {}
    exec(first, names)
    assert settings.keys() <= names.keys()
    names |= settings
    for block in rest:
        exec(block, names)
    assert Path(f"{page}.png").exists()
    assert (PAGES / f"{page}.png").exists()
    return names


def test_phone(capsys):
    page = run_page("phone")
    assert (page["verified"].elements, page["verified"].mismatches) == (3590, 0)
    assert not any(other.mismatches for other in page["verified"].others.values())
    (image,) = page["report"].inputs
    assert (image.dtype, image.scale, image.zero_point) == ("uint8", np.float32(1 / 255), 0)
    predicted = page["model"](page["test_images"]).argmax(1)
    assert page["answers"] == [page["NAMES"][label] for label in predicted]
    assert np.mean(page["right"]) > page["float_accuracy"] - 0.01 > 0.96

    (command,) = blocks("phone", "sh")
    assert main([*command.split()[1:], "--seconds", "0.01"]) == 0
    assert re.search(r"conv2 +XNNPACK", capsys.readouterr().out)


def write_tones(folder):
    """Each "digit" is a tone of its own, in a little noise."""
    time, noise = np.arange(3200) / 8000, np.random.default_rng(0)
    for digit in range(10):
        for take in range(4, 17):
            tone = np.sin(2 * np.pi * (digit + 1) * 350 * time) * np.hanning(len(time))
            samples = noise.uniform(0.1, 0.5) * tone + noise.normal(0, 0.003, len(time))
            soundfile.write(folder / f"{digit}_tone_{take}.wav", samples, 8000)


def run_the_cpp_loop(report, scores):
    (samples,), (output,) = report.inputs, report.outputs
    integers = (scores.T / output.scale).round() + output.zero_point
    Path("recorded").write_bytes(integers.to(torch.int8).numpy().tobytes())
    methods = (f"TfLiteStatus {method(op)}() {{ return kTfLiteOk; }}" for op in report.ops)
    folder = Path("tensorflow/lite/micro")
    folder.mkdir(parents=True)
    (folder / "micro_mutable_op_resolver.h").write_text(
        STAND_IN.replace("METHODS", "\n".join(methods))
    )
    (folder / "micro_interpreter.h").touch()
    (folder / "micro_resource_variable.h").touch()
    (source,) = blocks("microcontroller", "cpp")
    Path("main.cc").write_text(source)
    sizes = f"-DSAMPLES={np.prod(samples.shape)}", f"-DSCORES={np.prod(output.shape)}"
    flags = "-std=c++17", "-Wall", "-Werror", "-I.", f"-DZERO_POINT={output.zero_point}", *sizes
    subprocess.run(["c++", *flags, "main.cc", "-o", "main"], check=True)
    recording = Path("recording.pcm").read_bytes()
    printed = subprocess.check_output(["./main"], input=recording)
    assert Path("given").read_bytes() == recording
    return printed.decode().splitlines()


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_microcontroller(tmp_path, capsys):
    pytest.importorskip("tflite_micro", reason="there is no wheel for this platform")
    write_tones(tmp_path)
    page = run_page("microcontroller", RECORDINGS=tmp_path, EPOCHS=25)
    assert (page["verified"].elements, page["verified"].mismatches) == (640, 0)
    assert page["accuracy"](page["model"]) == page["float_accuracy"] == 1
    heard = re.findall(r"heard \d at frame \d+", capsys.readouterr().out)
    said = page["test_labels"][page["chosen"]].tolist()
    assert [int(line.split()[1]) for line in heard] == said
    assert run_the_cpp_loop(page["report"], page["scores"]) == heard


def write_reviews_and_a_tiny_bert(folder):
    transformers = pytest.importorskip("transformers")
    moods = ["dull", "tired", "mess"], ["warm", "funny", "fine"]
    plain, choose = ["a", "and", "film", "plot"], random.Random(0)
    for name, count in ("train.tsv", 480), ("dev.tsv", 64):
        lines = []
        for label in [0, 1] * (count // 2):
            words = choose.choices(moods[label], k=2) + choose.choices(
                plain, k=choose.randint(1, 5)
            )
            lines.append(f"{' '.join(choose.sample(words, len(words)))}\t{label}\n")
        (folder / name).write_text("".join(lines))

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *plain, *moods[0], *moods[1]]
    (folder / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, hidden_dropout_prob=0.0, **sizes
    )
    bert = transformers.BertModel(config)
    with torch.no_grad():  # two large channels, beside which int8 loses the others
        layer = bert.encoder.layer[0]
        layer.output.dense.weight *= 10
        layer.intermediate.dense.weight *= 10
        layer.output.dense.bias[:2] = torch.tensor([400.0, -400.0])
        layer.output.LayerNorm.weight[:2], layer.output.LayerNorm.weight[2:] = 0, 100
    bert.save_pretrained(folder)


def test_transformer(tmp_path, capsys):
    write_reviews_and_a_tiny_bert(tmp_path)
    with pytest.warns(qat.QatWarning, match=r"loses the signal \(too few levels\)"):
        page = run_page("transformer", MODEL=str(tmp_path), DATA=tmp_path, STEPS=30, LR=3e-3)
    assert page["calibrated"].mean() < 0.95 < 0.99 < page["tuned"].mean()
    assert page["quantized_accuracy"] == page["float_accuracy"] == 1
    assert (page["verified"].elements, page["verified"].mismatches) == (32, 0)
    assert page["verified"].snr_db > 25
    assert capsys.readouterr().out.endswith("funny film: good\na dull and tired mess: bad\n")
