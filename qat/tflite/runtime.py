"""The real interpreters on PyTorch tensors."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qat.errors import QatError
from qat.tflite import interpreters

TITLES = {
    "reference": "LiteRT's reference interpreter",
    "xnnpack": "LiteRT's default interpreter",
    "micro": "TensorFlow Lite Micro",
}


class Runtime:
    """An interpreter, reached through `ask(method, *arguments)`."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arrays = [value.cpu().contiguous().numpy() for value in inputs]
        return [torch.tensor(array, device="cpu") for array in self._ask("run", arrays)]

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor's value after the last call, by name. Needs `keep_all`."""
        return {name: torch.tensor(x, device="cpu") for name, x in self._ask("tensors").items()}


def installed() -> list[str]:
    return [name for name in TITLES if name != "micro" or importlib.util.find_spec("tflite_micro")]


def require_installed(target: str) -> None:
    if target not in installed():
        raise QatError(
            f"running target {target!r} needs the tflite-micro package, which exists for Linux "
            "x86-64. Install it with: pip install tflite-micro"
        )


def open_on(target: str, content: bytes, keep_all: bool = False) -> Runtime:
    """The file on a runtime in this process, which an abort would end."""
    require_installed(target)
    try:
        interpreter = interpreters.load(target, content, keep_all)
    except (ImportError, RuntimeError, ValueError) as error:
        raise QatError(f"{TITLES[target]} cannot load the file: {error}") from error
    return Runtime(lambda method, *arguments: getattr(interpreter, method)(*arguments))
