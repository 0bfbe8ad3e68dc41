"""The values that go into a file and should come out of it, and how far two results differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qat.checks.rows import copied
from qat.core.op import is_real
from qat.deploy.feeding import Feeder
from qat.execute.lowered import Lowered, file_order
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import plain_tensors
from qat.model.prepared import Prepared
from qat.tflite import graph


@dataclass
class Difference:
    elements: int = 0
    mismatches: int = 0
    max_lsb: int = 0
    _counted: list[Tensor] = field(default_factory=list)  # the latest call's mismatches

    def add(
        self,
        firsts: list[Tensor],
        seconds: list[Tensor],
        scales: list[float | None],
        is_repeat: bool = False,
    ) -> None:
        """A repeat of the latest call counts no element, and no mismatch, a second time."""
        counted, self._counted = self._counted, []
        for index, (first, second, scale) in enumerate(zip(firsts, seconds, scales, strict=False)):
            differs = first != second
            self._counted.append(differs)
            self.elements += 0 if is_repeat else differs.numel()
            if differs.any():
                self.mismatches += int((differs & ~counted[index] if is_repeat else differs).sum())
                lsb = ((first - second).abs().nan_to_num(0, 0) / scale).max() if scale else 0
                self.max_lsb = max(self.max_lsb, round(float(lsb)), 1 if scale else 0)


def file_inputs(prepared: Prepared, lowered: Lowered, arguments: Arguments) -> dict[str, Tensor]:
    """Real values, with their axes in the file's order. A streaming file's states are left out."""
    given = prepared.root.plain_tensors(arguments)
    names = [name for name in lowered.graph.inputs if name not in lowered.states]
    return {name: in_file_order(given[name], lowered.moved_ranks) for name in names}


def in_whole_calls(
    prepared: Prepared, lowered: Lowered, feeder: Feeder, arguments: Arguments
) -> Arguments:
    """Without the frames at the end of a sequence that do not fill a streaming file's call."""
    if feeder.stream is None or feeder.stream.frames == 1:
        return arguments
    inputs = file_inputs(prepared, lowered, arguments)
    length, axes = (
        feeder.length([*inputs.values()]),
        dict(zip(inputs, feeder.stream.inputs, strict=True)),
    )

    def cut(name: str, x: Tensor) -> Tensor:
        axis = axes.get(name)
        return (
            x
            if axis is None
            else x.narrow(file_order(x.dim(), lowered.moved_ranks)[axis], 0, length)
        )

    return prepared.root.map(cut, arguments, unpack=True)


def file_outputs(lowered: Lowered, results: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of `forward`'s results that the file has, in its order and with its axes."""
    names = lowered.results.values()
    return {name: in_file_order(results[name], lowered.moved_ranks) for name in names}


def evaluated(prepared: Prepared, arguments: Arguments) -> dict[str, Tensor]:
    args, kwargs = copied(prepared, prepared.root.without(prepared.training_inputs, arguments))
    # The model's own hooks could not take the arguments that are added for the file.
    model = prepared.root if prepared.zones or prepared.kept.places else prepared.model
    with prepared.as_in_a_file():
        return plain_tensors(model(*args, **kwargs))


def evaluated_as_file(
    prepared: Prepared, lowered: Lowered, arguments: Arguments
) -> dict[str, Tensor]:
    """Call after call, if the model carries a stream's states. It may round them in between."""
    if lowered.stepped is None:
        return evaluated(prepared, arguments)
    (axes, result_axes), root, frames = lowered.stepped, prepared.root, lowered.frames
    whole = root.plain_tensors(arguments)
    given, calls = dict(whole), []
    for start in range(0, min(whole[n].shape[a] for n, a in axes.items()) - frames + 1, frames):
        given |= {name: whole[name].narrow(axis, start, frames) for name, axis in axes.items()}
        calls.append(evaluated(prepared, root.map(given.get, arguments)))
        given |= {name: calls[-1][result] for name, (_, result) in lowered.own_states.items()}
    joined = {n: torch.cat([call[n] for call in calls], axis) for n, axis in result_axes.items()}
    return {**calls[-1], **joined}


def in_file_order(x: Tensor, moved_ranks: Sequence[int]) -> Tensor:
    x = x.float() if is_real(x) else x
    return x.cpu().permute(file_order(x.dim(), moved_ranks))


def output_scales(file: graph.Graph) -> list[float | None]:
    """The size of one LSB of each output. An output that was never an integer has none."""
    sources = {
        n.output: n.inputs[0] for n in file.nodes if n.operator.code in ("DEQUANTIZE", "RESHAPE")
    }
    scales = []
    for tensor in file.outputs.values():
        while not tensor.quantization and tensor in sources:
            tensor = sources[tensor]
        scales.append(tensor.q.scale if tensor.quantization else None)
    return scales
