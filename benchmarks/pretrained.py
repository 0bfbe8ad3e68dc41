"""Pretrained models after `calibrate` and after `tune`, on data that neither has seen.

python -m benchmarks.pretrained --images imagenet-samples --sentences sst2 --speech clips
"""

import argparse
import copy
import csv
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from torch import Tensor, nn

import qat

_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
_TOKENS = 48


class Task(NamedTuple):
    model: nn.Module
    tuning: list[Any]  # batches
    held_out: list[Any]
    read: Callable[[Any, Any], Tensor]  # what is scored, from a batch and the model's result
    score: Callable[[Tensor, Tensor], float]  # from all of that, and the float model's
    target: str = "xnnpack"


def _cosine(found: Tensor, real: Tensor) -> float:
    return float(F.cosine_similarity(found, real).mean())


def _accuracy(labels: Tensor) -> Callable[[Tensor, Tensor], float]:
    return lambda found, _: 100 * float((found.argmax(1) == labels).float().mean())


def _images(folder: Path, numbers: Sequence[int]) -> list[Tensor]:
    files = (Image.open(folder / f"{number:03}.jpg").convert("RGB") for number in numbers)
    pixels = torch.from_numpy(np.stack([np.asarray(file) for file in files]))
    return list(((pixels / 255 - _MEAN) / _STD).permute(0, 3, 1, 2).contiguous().split(20))


def resnet18(options: argparse.Namespace) -> Task:
    import timm

    tuning = range(0, 800, 4)
    held_out = [number for number in range(1000) if number not in tuning]
    batches = (_images(options.images, numbers) for numbers in (tuning, held_out))
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return Task(model, *batches, lambda _, y: y, _accuracy(torch.tensor(held_out)), "portable")


def dinov2(options: argparse.Namespace) -> Task:
    from transformers import AutoModel

    batches = (_images(options.images, n) for n in (range(0, 960, 16), range(1, 1000, 10)))
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    return Task(model, *batches, lambda _, y: y.pooler_output, _cosine)


def _sentences(name: str, file: Path, count: int) -> tuple[list[dict[str, Tensor]], Tensor]:
    from transformers import AutoTokenizer

    with file.open(encoding="utf-8") as lines:
        texts, labels = zip(*list(csv.reader(lines, delimiter="\t"))[:count], strict=True)
    options = {"padding": "max_length", "truncation": True, "max_length": _TOKENS}
    tokens = AutoTokenizer.from_pretrained(name)(list(texts), return_tensors="pt", **options)
    columns = tokens["input_ids"].split(16), tokens["attention_mask"].split(16)
    batches = [{"input_ids": x, "attention_mask": mask} for x, mask in zip(*columns, strict=True)]
    return batches, torch.tensor(list(map(int, labels)))


def minilm(options: argparse.Namespace) -> Task:
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    batches = (_sentences(name, options.sentences / f, 256)[0] for f in ("train.tsv", "dev.tsv"))

    def pooled(batch: dict[str, Tensor], y: Any) -> Tensor:
        return (y.last_hidden_state * batch["attention_mask"][..., None]).sum(1)

    return Task(AutoModel.from_pretrained(name, add_pooling_layer=False), *batches, pooled, _cosine)


def distilbert(options: argparse.Namespace) -> Task:
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tuning, _ = _sentences(name, options.sentences / "train.tsv", 256)
    held_out, labels = _sentences(name, options.sentences / "dev.tsv", 864)
    model = AutoModelForSequenceClassification.from_pretrained(name)
    return Task(model, tuning, held_out, lambda _, y: y.logits, _accuracy(labels))


def whisper(options: argparse.Namespace) -> Task:
    """The encoder. The float decoder transcribes what it puts out."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor
    from transformers.modeling_outputs import BaseModelOutput

    name = "openai/whisper-tiny"
    processor = WhisperProcessor.from_pretrained(name)
    whole = WhisperForConditionalGeneration.from_pretrained(name)
    clips = [soundfile.read(path) for path in sorted(options.speech.glob("*.wav"))]
    batches = [
        processor(x, sampling_rate=rate, return_tensors="pt").input_features for x, rate in clips
    ]

    def transcripts(states: Tensor) -> list[list[str]]:
        given = BaseModelOutput(last_hidden_state=states)
        tokens = whole.generate(encoder_outputs=given, language="en", max_new_tokens=128)
        texts = processor.batch_decode(tokens, skip_special_tokens=True)
        return [re.findall(r"\w+", text.lower()) for text in texts]

    def same_words(found: Tensor, real: Tensor) -> float:
        """In percent of the longer transcript, so that added words count against it too."""
        pairs = list(zip(transcripts(found), transcripts(real), strict=True))
        blocks = (SequenceMatcher(None, *pair).get_matching_blocks() for pair in pairs)
        same = sum(block.size for each in blocks for block in each)
        return 100 * same / sum(max(map(len, pair)) for pair in pairs)

    encoder = whole.get_encoder()
    return Task(encoder, batches[:4], batches[4:], lambda _, y: y.last_hidden_state, same_words)


CASES = {
    "resnet18-int4": (resnet18, "int4"),
    "minilm": (minilm, "int8"),
    "dinov2": (dinov2, "int8"),
    "distilbert": (distilbert, "int8"),
    "distilbert-int4": (distilbert, "int4"),
    "whisper": (whisper, "int8"),
}


@torch.no_grad()
def held_out_outputs(task: Task, model: Callable[..., Any]) -> Tensor:
    results = (task.read(b, model(**b) if isinstance(b, dict) else model(b)) for b in task.held_out)
    return torch.cat(list(results))


def score_text(task: Task, found: Tensor, real: Tensor) -> str:
    return f"{task.score(found, real):.4g}"


def _on_litert(task: Task, model: nn.Module, real: Tensor) -> str:
    """The score of the file on the default interpreter. One batch is compared with `eval()`."""
    with tempfile.TemporaryDirectory() as folder:
        file = qat.export(
            model, Path(folder, "m.tflite"), task.held_out[0], io="float", check=False
        )
        runtime = Interpreter(str(file.path), num_threads=torch.get_num_threads())
    run, given = runtime.get_signature_runner(), file.inputs

    def from_file(*args: Tensor, **kwargs: Tensor) -> Any:
        xs = args or [kwargs[each.name] for each in given]
        found = run(**{i.name: x.numpy().astype(i.dtype) for i, x in zip(given, xs, strict=True)})
        named = {name: torch.from_numpy(y) for name, y in found.items()}
        return named.get("output_0", SimpleNamespace(**named))

    found, expected = (
        held_out_outputs(task, from_file),
        held_out_outputs(task._replace(held_out=task.held_out[:1]), model),
    )
    mismatches = int((found[: len(expected)] != expected).sum())
    return f"{score_text(task, found, real)} ({file.bytes / 1e6:.2f} MB, {mismatches} mismatches)"


def measure(name: str, options: argparse.Namespace) -> None:
    make, weights = CASES[name]
    task = make(options)
    real = held_out_outputs(task, task.model.eval())
    print(f"{name}\n  float: {score_text(task, real, real)}", flush=True)
    rules = [  # no runtime looks up int4 rows
        qat.Rule(path, weights="int8")
        for path, module in task.model.named_modules()
        if isinstance(module, nn.Embedding)
    ]
    config = qat.Config(weights=weights, target=task.target, rules=rules)
    model = qat.prepare(copy.deepcopy(task.model), config=config)
    qat.calibrate(model, task.tuning, check=False)
    print(f"  calibrated: {_on_litert(task, model, real)}", flush=True)
    start, used = time.perf_counter(), time.process_time()
    print(" ", qat.tune(model, task.tuning, snr_db=options.snr_db, progress=False))
    print(
        f"  in {time.perf_counter() - start:.0f} s, {time.process_time() - used:.0f} s of one core"
    )
    print(f"  tuned: {_on_litert(task, model, real)}", flush=True)


def parse_options(program: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{program}")
    parser.add_argument(
        "--images", type=Path, help="one for each ImageNet class, as 000.jpg and on"
    )
    parser.add_argument("--sentences", type=Path, help="SST-2, as train.tsv and dev.tsv")
    parser.add_argument("--speech", type=Path, help="16 kHz WAV files of English, up to 30 s each")
    parser.add_argument("--snr-db", type=float, default=25, help="as for tune")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_options("pretrained")
    warnings.simplefilter("ignore", qat.QatWarning)
    for case in arguments.only:
        measure(case, arguments)
