"""States that `forward` takes and returns, as inputs and outputs of a file."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from qat.execute.lowered import Lowered
from qat.tflite import graph


class StatePair(NamedTuple):
    argument: str
    result: str
    input: graph.Tensor
    output: graph.Tensor
    is_certain: bool  # one call cannot always show that a caller feeds it back

    @property
    def has_one_scale(self) -> bool:
        return self.input.quantization == self.output.quantization

    def as_input(self, y: Tensor) -> Tensor:
        """The real values that the output's integers stand for once they are copied in."""
        if self.has_one_scale:
            return y
        return self.input.q.dequantize((y / self.output.q.scale).round() + self.output.q.zero_point)


def state_pairs(lowered: Lowered, file: graph.Graph) -> Iterator[StatePair]:
    """Those of equal shapes. A streaming file has its own states in their place."""
    inputs = dict(zip(lowered.graph.inputs, file.inputs.values(), strict=True))
    outputs = dict(zip(lowered.results.values(), file.outputs.values(), strict=False))
    for result, argument in () if lowered.states else lowered.plan.feedback.items():
        taken, returned = inputs.get(argument), outputs.get(result)
        if taken and returned and taken.shape == returned.shape:
            is_certain = result in lowered.plan.states
            yield StatePair(argument, result, taken, returned, is_certain)


def fed_back_pairs(lowered: Lowered, file: graph.Graph) -> list[StatePair]:
    return [
        pair
        for pair in state_pairs(lowered, file)
        if pair.input.dtype == pair.output.dtype and (pair.has_one_scale or pair.is_certain)
    ]


def doubtful_pairs(lowered: Lowered) -> list[str]:
    """Notes on what may be a state, and could not be fed back if it were."""
    return [
        f"the output {pair.result!r} has another scale than the input {pair.argument!r}. If it is "
        "that input's next value, calibrate with the states fed back"
        for pair in state_pairs(lowered, lowered.graph)
        if not (pair.has_one_scale or pair.is_certain)
    ]


def mismatched_states(lowered: Lowered) -> list[str]:
    """Arguments that are only states, and come back in their shape but not as the same integers."""
    nodes = lowered.plan.nodes
    layers = [node for node in nodes if node.is_stateful]

    def arguments_behind(indices: set[int | None]) -> set[str]:
        names, pending = set(), [index for index in indices if index is not None]
        while pending:
            node = nodes[pending.pop()]
            names.update([node.name] if node.spec is None else [])
            new = {*node.inputs} - indices if not node.is_stateful else set()
            indices |= new
            pending += [index for index in new if index is not None]
        return names

    states = arguments_behind({i for node in layers for i in node.inputs[1:]})
    states -= arguments_behind({node.inputs[0] for node in layers})
    notes = []
    for name in sorted((states & lowered.graph.inputs.keys()) - lowered.own_states.keys()):
        tensor, outputs = lowered.graph.inputs[name], lowered.graph.outputs.values()
        alike = [other.quantization for other in outputs if other.shape == tensor.shape]
        if (
            alike
            and tensor.quantization
            and (
                tensor.quantization not in alike
                or not any(s.name == name and s.state for s in nodes)
            )
        ):
            notes.append(
                f"the state {name!r} does not come back at the scale that it goes in, so its "
                "integers cannot be fed back. Pass it to its layer, and return it, unchanged."
            )
    return notes
