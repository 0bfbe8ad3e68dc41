import json
import subprocess
import sys
from pathlib import Path

import pytest

from qat import QatError
from qat.cli import main
from qat.runner.tasks import LanguageModel
from qat_recipes.characters import load

TEXT = "the quick brown fox jumps over the lazy dog\n" * 100


def test_rows_go_on_from_batch_to_batch_and_labels_are_the_next_character(tmp_path):
    (tmp_path / "input.txt").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    (x, labels), (then, _), *_ = LanguageModel().batches(load(tmp_path, 5)["train"], 3, True)
    assert bytes([*x[0], *then[0]]) == b"the quick "
    assert bytes(list(labels[0])) == b"he qu"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("other.txt", TEXT, "neither"),
        ("input.txt", "é" * 9999, "ASCII"),
        ("input.txt", "", "short"),
    ],
)
def test_bad_data(name, text, message, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(QatError, match=message):
        load(tmp_path)


def test_the_recipe_and_the_streaming_example(tmp_path):
    (tmp_path / "input.txt").write_text(TEXT)
    small = "model_args.width=32", "data_args.length=16", "batch_size=4", "float.lr=0.02"
    assert main(["run", "char_lstm", "--data", str(tmp_path), "--out", str(tmp_path), *small]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["mismatches"] == 0
    assert results["file_bits_per_token"] == results["qat_bits_per_token"] < 0.5
    assert 0 < results["train_eval_gap"] < 0.02

    example = Path(__file__).parents[2] / "docs/examples/stream.py"
    command = [sys.executable, example, tmp_path / "model.tflite", "the quick"]
    assert (
        "fox jumps over"
        in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    )
