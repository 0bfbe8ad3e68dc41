"""Feeding a file that keeps its states in resource variables, which no caller can set."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from qat.deploy.feeding import Feeder
from qat.tflite import graph
from qat.tflite.target import Target

_MOST_REPEATED_CALLS = 16


def feeder_for(file: graph.Graph, metadata: Mapping[str, Any], target: Target) -> Feeder:
    return (VariableFeeder if "variables" in metadata else Feeder)(file, metadata, target)


class VariableFeeder(Feeder):
    """A stream starts anew for each piece. Any other file goes on from the `earlier` calls."""

    def __init__(self, file: graph.Graph, metadata: Mapping[str, Any], target: Target) -> None:
        super().__init__(file, metadata, target)
        count = metadata["variables"]
        inputs, outputs = list(file.inputs.values()), list(file.outputs.values())
        self.inputs, self.states, self.outputs = inputs[:-count], inputs[-count:], outputs[:-count]
        self.earlier: list[list[list[Tensor]]] = []  # the pieces of each call
        self._pieces: list[list[Tensor]] = []

    @property
    def is_due_to_restart(self) -> bool:
        """The pieces of a larger batch share one runtime, so each repeats its earlier calls."""
        return len(self.earlier) >= _MOST_REPEATED_CALLS and len(self.earlier[0]) > 1

    def run(self, runtime: Any, pieces: list[list[Tensor]], likes: list[Tensor]) -> list[Tensor]:
        self._pieces = pieces
        return super().run(runtime, pieces, likes)

    def call(self, runtime: Any, piece: list[Tensor]) -> list[Tensor]:
        if not (self.earlier and len(self.earlier[0]) == 1):
            runtime.reset()
            for pieces in self.earlier:
                runtime(pieces[[each is piece for each in self._pieces].index(True)])
        return super().call(lambda values: runtime(values[: len(self.inputs)]), piece)
