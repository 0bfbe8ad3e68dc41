"""The real interpreters on PyTorch tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from qat.errors import QatError
from qat.tflite import interpreters
from qat.tflite.target import Target


class Runtime:
    """An interpreter, reached through `ask(method, *arguments)`."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arrays = [value.cpu().contiguous().numpy() for value in inputs]
        return [torch.tensor(array, device="cpu") for array in self._ask("run", arrays)]

    def reset(self) -> None:
        """Back to the states of a file that has just been loaded."""
        self._ask("reset")

    def select(self, signature: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """The signature for later calls, and the order of its tensors."""
        self._ask("select", signature, inputs, outputs)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor's value after the last call, by name. Needs `keep_all`."""
        return {name: torch.tensor(x, device="cpu") for name, x in self._ask("tensors").items()}


def open_on(target: Target, content: bytes, keep_all: bool = False) -> Runtime:
    """The file on a runtime in this process, which an abort would end."""
    target.require_installed()
    options = {**target.interpreter.options, "keep_all": keep_all}
    try:
        interpreter = interpreters.load(target.interpreter.kind, content, options)
    except (ImportError, RuntimeError, ValueError) as error:
        raise QatError(f"{target.title} cannot load the file: {error}") from error
    return Runtime(lambda method, *arguments: getattr(interpreter, method)(*arguments))
