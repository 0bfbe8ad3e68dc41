import json

import numpy as np
import pytest
import soundfile
import torch

from qat import QatError
from qat.cli import main
from qat_recipes.spoken_digits import load, load_raw


def chirp(digit, length=3000):
    time = np.arange(length) / 8000
    return 0.5 * np.sin(2 * np.pi * (300 + 300 * digit) * time * (1 + time))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "recordings"
    folder.mkdir()
    for digit in range(3):
        for take in 0, 4, 5, 9, 10, 49:
            samples = chirp(digit, 3000 + 150 * take)  # the last is longer than a second
            soundfile.write(folder / f"{digit}_ann_{take}.wav", samples, 8000, "FLOAT")
    return folder


def test_the_take_decides_the_split_and_the_name_the_label(folder):
    (folder / "._0_ann_0.wav").write_bytes(b"resource fork")
    soundfile.write(folder / "7_van_der_Berg_3.WAV", chirp(7), 8000)
    labels = {name: split.labels for name, split in load(folder).items()}
    assert labels["test"] == [0, 0, 1, 1, 2, 2, 7]
    assert labels["train"] == labels["validation"] == [0, 0, 1, 1, 2, 2]


def test_the_parent_folder_gives_the_same_features(folder):
    assert load(folder.parent)["test"].features.equal(load(folder)["test"].features)


def test_the_test_split_does_not_leak_into_the_normalisation(folder):
    before = load(folder)["train"].features
    soundfile.write(folder / "9_bob_0.wav", chirp(9), 8000)
    assert load(folder)["train"].features.equal(before)


def test_only_training_clips_are_shifted(folder):
    for name, split in load(folder).items():
        reads = torch.stack([split[0][0] for _ in range(20)])
        assert reads.shape == (20, 1, 49, 10)
        assert (len(reads.unique(dim=0)) > 1) == (name == "train")


def test_a_quiet_stereo_copy_has_the_same_features(folder):
    before = load(folder)["test"][0][0]
    soundfile.write(folder / "0_ann_0.wav", np.stack([chirp(0) / 8] * 2, 1), 8000, "FLOAT")
    assert load(folder)["test"][0][0].equal(before)


@pytest.mark.parametrize(
    ("write", "name", "message"),
    [
        (lambda path: path.write_bytes(b"RIFF"), "0_bob_0.wav", "cannot read"),
        (lambda path: soundfile.write(path, chirp(0), 8000), "hello.wav", "is not named"),
        (lambda path: soundfile.write(path, chirp(0), 16000), "0_bob_0.wav", "16000 Hz"),
        (lambda path: soundfile.write(path, np.zeros(0), 8000), "0_bob_0.wav", "no samples"),
        (lambda path: soundfile.write(path, [np.nan], 8000, "FLOAT"), "0_bob_0.wav", "NaN"),
    ],
)
def test_a_bad_recording_is_named(folder, write, name, message):
    write(folder / name)
    with pytest.raises(QatError, match=message) as caught:
        load(folder)
    assert name in str(caught.value)


@pytest.mark.parametrize("options", [("PCM_16",), ("FLOAT",), ("PCM_16", "BIG")])
@pytest.mark.parametrize("missing", [1, 3000])
def test_a_truncated_recording_is_named(folder, options, missing):
    soundfile.write(path := folder / "0_bob_0.wav", chirp(0), 8000, *options)
    path.write_bytes(path.read_bytes()[:-missing])
    with pytest.raises(QatError, match=f"0_bob_0.wav is truncated: {missing:,} bytes"):
        load(folder)


def test_a_recording_that_was_written_to_a_pipe_is_whole(folder):
    soundfile.write(path := folder / "0_ann_0.wav", chirp(0), 8000, "PCM_16")
    before, wav = load(folder)["test"].features, path.read_bytes()
    path.write_bytes(wav[:40] + b"\xff" * 4 + wav[44:])
    assert load(folder)["test"].features.equal(before)


@pytest.mark.parametrize(("removed", "message"), [("*", "no WAV files"), ("*_??.wav", "train")])
def test_missing_recordings_are_named(folder, removed, message):
    for path in list(folder.glob(removed)):
        path.unlink()
    with pytest.raises(QatError, match=message):
        load(folder)


def test_the_recipe_runs_from_wav_files_to_an_exact_model(folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # restores the import path afterwards
    options = ["--data", str(folder), "--out", str(tmp_path), "float.epochs=2", "qat.epochs=3"]
    assert main(["run", "kws_dscnn", *options]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["mismatches"], results["file_accuracy"]) == (0, results["qat_accuracy"])


def test_raw_samples_keep_their_level_and_only_held_out_ones_are_attenuated(folder):
    loud, quiet = load_raw(folder), load_raw(folder, attenuation=20)
    peaks = [int(splits["test"][0][0].max()) for splits in (loud, quiet)]
    assert peaks == pytest.approx([16384, 1638], abs=2)
    assert loud["train"].samples.equal(quiet["train"].samples)
    assert loud["train"][0][0].dtype == torch.int16
