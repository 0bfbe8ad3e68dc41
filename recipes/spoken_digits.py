"""The Free Spoken Digit Dataset (Zohar Jackson and contributors, CC BY-SA 4.0).

Takes 0 to 4 are its published test split. We hold out takes 5 to 9 for validation.
"""

import re
import struct
from collections import defaultdict
from pathlib import Path

import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from qat import QatError
from qat_recipes.audio_features import SAMPLE_RATE, mfcc

_FILE_NAME = re.compile(r"(\d)_.+_(\d+)")
_SOURCE = "https://github.com/Jakobovski/free-spoken-digit-dataset"
_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe gives a size of at least this
_MOST_SHIFT, _MOST_ATTENUATION = 800, 26  # in samples, and in dB


class Clips(Dataset[tuple[Tensor, int]]):
    """[1, 49, 10] features, rolled in time by up to `shift` frames each time they are read."""

    def __init__(self, features: Tensor, labels: list[int], shift: int) -> None:
        self.features, self.labels, self.shift = features, labels, shift

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        frames = int(torch.randint(-self.shift, self.shift + 1, ())) if self.shift else 0
        return self.features[index].roll(frames, 0)[None], self.labels[index]


class RawClips(Dataset[tuple[Tensor, int]]):
    """8,000 int16 samples. For training, each reading is shifted and made quieter at random."""

    def __init__(self, samples: Tensor, labels: list[int], is_varied: bool) -> None:
        self.samples, self.labels, self.is_varied = samples, labels, is_varied

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        clip = self.samples[index]
        if self.is_varied:
            shift = int(torch.randint(-_MOST_SHIFT, _MOST_SHIFT + 1, ()))
            clip = clip.roll(shift) * 10 ** (-_MOST_ATTENUATION * float(torch.rand(())) / 20)
        return (clip * 32768).round().clamp(-32768, 32767).short(), self.labels[index]


def load_raw(folder: Path | None, attenuation: float = 0) -> dict[str, RawClips]:
    """Samples at their recorded level. The held-out splits are `attenuation` dB quieter."""
    clips, labels = _splits(folder)
    gains = {split: 1 if split == "train" else 10 ** (-attenuation / 20) for split in clips}
    return {
        split: RawClips(torch.stack(samples) * gains[split], labels[split], split == "train")
        for split, samples in clips.items()
    }


def load(folder: Path | None, shift: int = 5) -> dict[str, Clips]:
    """`folder` is the data set's `recordings` folder, or its parent."""
    clips, labels = _splits(folder)
    features = {
        split: mfcc(_at_full_scale(torch.stack(samples))) for split, samples in clips.items()
    }
    deviation, mean = torch.std_mean(features["train"], dim=(0, 1))
    return {
        split: Clips((values - mean) / deviation, labels[split], shift if split == "train" else 0)
        for split, values in features.items()
    }


def _at_full_scale(clips: Tensor) -> Tensor:
    return clips / clips.abs().amax(1, keepdim=True).clamp(min=1e-6)


def _splits(folder: Path | None) -> tuple[dict[str, list[Tensor]], dict[str, list[int]]]:
    """The clips and the labels of each."""
    clips, labels = defaultdict(list), defaultdict(list)
    for path in _recordings(folder):
        if not (match := _FILE_NAME.fullmatch(path.stem)):
            raise QatError(f"{path} is not named {{digit}}_{{speaker}}_{{take}}.wav")
        digit, take = map(int, match.groups())
        split = "test" if take < 5 else "validation" if take < 10 else "train"
        clips[split].append(_one_second(path))
        labels[split].append(digit)
    for split, takes in ("test", "0 to 4"), ("train", "10 and up"):
        if split not in clips:
            raise QatError(f"{folder} has no recordings for the {split} split, takes {takes}")
    return clips, labels


def _recordings(folder: Path | None) -> list[Path]:
    if folder is None:
        raise QatError(f"this recipe needs --data, the folder with the recordings from {_SOURCE}")
    if (folder / "recordings").is_dir():
        folder /= "recordings"
    # Archives made on macOS hold a hidden "._" twin of each file.
    paths = sorted(p for p in folder.glob("*.[wW][aA][vV]") if not p.name.startswith("."))
    if not paths:
        raise QatError(f"the data folder {folder} holds no WAV files. Get them from {_SOURCE}")
    return paths


def _missing_bytes(wav: bytes) -> int:
    """How far the samples fall short of the header's count. libsndfile reads what is there."""
    header, start = struct.Struct(">4sI" if wav.startswith(b"RIFX") else "<4sI"), 12
    while start + header.size <= len(wav):
        name, size = header.unpack_from(wav, start)
        start += header.size
        if name == b"data":
            return max(start + size - len(wav), 0) if size < _UNKNOWN_SIZE else 0
        start += size + size % 2
    return 0


def _one_second(path: Path) -> Tensor:
    """The recording in mono, centred in one second."""
    try:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise QatError(f"cannot read {path}: {error}") from error
    if missing := _missing_bytes(path.read_bytes()):
        raise QatError(f"{path} is truncated: {missing:,} bytes of its samples are missing")
    if rate != SAMPLE_RATE:
        raise QatError(f"{path} is sampled at {rate} Hz. Resample it to {SAMPLE_RATE} Hz.")
    if not len(samples):
        raise QatError(f"{path} holds no samples")
    clip = torch.from_numpy(samples).mean(1)
    if not clip.isfinite().all():
        raise QatError(f"{path} holds NaN or infinity")
    spare = SAMPLE_RATE - len(clip)  # negative padding crops
    return F.pad(clip, (spare // 2, spare - spare // 2))
