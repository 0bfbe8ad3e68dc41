"""The file from which a killed `qat run` goes on. It loads with `weights_only=True`.

Version 1 is a dict:

    version       int
    identity      a digest of the recipe, the initial model, the data and the number of processes
    phase, epoch  "float" or "qat", and how many of its epochs are done
    parts         the `state_dict` of "model", "optimizer", "schedule" and any "teacher"
    random        each rank's generators
    float_scores  the float model's scores on the test split, once it is trained
"""

import hashlib
import io
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

from qat.errors import QatError
from qat.files import write_atomically
from qat.intercept.pytrees import tensors_in
from qat.runner.ranks import Ranks
from qat.runner.recipe import Recipe

VERSION = 1
_KEYS = {"version", "identity", "phase", "epoch", "parts", "random", "float_scores"}
_SAMPLES = 64  # of each split, to tell whether the data is the same


class Progress:
    def __init__(self, path: Path, identity: str, ranks: Ranks) -> None:
        self.path, self.identity, self.ranks = path, identity, ranks
        self.float_scores: dict[str, float] = {}
        self._found: dict[str, Any] = {}

    @property
    def phase(self) -> str | None:
        """The phase that is waiting to be restored."""
        return self._found.get("phase")

    def read(self) -> str | None:
        """Look for an earlier run's file. Returns what to tell the user."""
        # Only the first rank's machine need have it.
        found = self.ranks.gather(self._load() if self.ranks.is_first else None)[0]
        if found is None:
            return None
        if found["identity"] != self.ranks.gather(self.identity)[0]:
            return (
                f"starting again, since {self.path} is of another recipe, model, data set or "
                "number of processes"
            )
        self._found, self.float_scores = found, found["float_scores"]
        return f"resuming after {found['phase']} epoch {found['epoch']}, from {self.path}"

    def _load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        unreadable = QatError(
            f"cannot read {self.path}: it is damaged, or qat run did not write it. Delete it to "
            "start again."
        )
        try:
            found = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:  # damage shows as nearly any type
            raise unreadable from error
        if isinstance(found, dict) and found.get("version", VERSION) != VERSION:
            raise QatError(
                f"{self.path} has version {found['version']}, and this release reads version "
                f"{VERSION}. Upgrade exact-qat, or delete the file to start again."
            )
        if not isinstance(found, dict) or set(found) != _KEYS:
            raise unreadable
        return found

    def restore(self, phase: str, parts: Mapping[str, Any]) -> int:
        """Put back the state of an earlier run that stopped in `phase`. Returns its epochs."""
        if self.phase != phase:
            return 0
        found, self._found = self._found, {}
        for name, part in parts.items():
            part.load_state_dict(found["parts"][name])
        _set_random_state(found["random"][self.ranks.own], self.ranks.device)
        return found["epoch"]

    def save(self, phase: str, epoch: int, parts: Mapping[str, Any]) -> None:
        generators = self.ranks.gather(_random_state(self.ranks.device))
        if self.ranks.is_first:
            content = {
                "version": VERSION,
                "identity": self.identity,
                "phase": phase,
                "epoch": epoch,
                "parts": {name: part.state_dict() for name, part in parts.items()},
                "random": generators,
                "float_scores": self.float_scores,
            }
            file = io.BytesIO()
            torch.save(content, file)
            write_atomically(self.path, file.getvalue())

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def identify(recipe: Recipe, model: nn.Module, splits: Mapping[str, Any], ranks: Ranks) -> str:
    """A digest that is the same for two runs of which one can go on from the other."""
    state = _initial_state(model)
    digest = hashlib.sha256(repr((recipe, ranks.count, list(state))).encode())
    if recipe.qat.tune:
        digest.update(f"tune to {float(recipe.qat.tune_snr_db)}".encode())
    tensors = tensors_in(state)
    with keeping_random_state(ranks.device):
        for name in "train", "test":
            split = splits[name]
            digest.update(repr(len(split)).encode())
            for index in range(0, len(split), -(-len(split) // _SAMPLES)):
                tensors += tensors_in(default_collate([split[index]]))
    for tensor in tensors:
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _initial_state(model: nn.Module) -> dict[str, Any]:
    """Any `qat.nn` entries are as in checkpoint version 1, so that old digests stay valid."""
    return {
        key: torch.ones_like(value) if key.endswith("_qat.version") else value
        for key, value in model.state_dict().items()
        if not key.endswith(("_qat.single_path", "_qat.config")) and "_qat.windows." not in key
    }


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """For reading data on the side, since augmentation draws from the generators."""
    before = _random_state(device)
    try:
        yield
    finally:
        _set_random_state(before, device)


def _random_state(device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
