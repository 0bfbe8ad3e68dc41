"""Values that change from call to call, and that a file would hold as constants."""

from typing import Any

import numpy as np

from qat.batches import as_arguments
from qat.errors import QatError, some_of
from qat.execute.lowered import Lowered
from qat.graph.carried import carried_state
from qat.graph.trace import Trace
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import Mapper
from qat.model.prepared import Prepared


def refuse_carried_state(prepared: Prepared, example: Arguments) -> None:
    """Of the states that the model keeps, those that are not among the file's inputs."""
    root, labels = prepared.root, prepared.training_inputs
    with prepared.as_in_a_file(), prepared.attributing_errors(example):
        carried = carried_state(root, root.without(labels, example), labels)
    if others := [repr(str(place)) for place in carried]:
        raise QatError(
            f"a state is kept between calls in {some_of(others, 'attribute')}, and the file would "
            "hold its latest value as a constant. Only float tensors that keep their shapes, and "
            "that pass through covered ops, become states. Give it a fixed size, or let forward "
            "take it as an argument and return its next value."
        )
    if others := [repr(str(place)) for place in prepared.kept.with_own_start(root, example)]:
        raise QatError(
            f"while {some_of(others, 'attribute')} is empty, forward computes something other than "
            "it does from zeros, and a file's states start as zeros. Start from zeros, or let "
            "forward take the state as an argument and return its next value."
        )


def notes_on_kept_states(prepared: Prepared, lowered: Lowered) -> list[str]:
    return [
        f"{str(place)!r} was not zero when the model was first called. A sequence from the file's "
        "zero state is the one that eval() gives after it is set to zeros"
        for place, kept in prepared.kept.places.items()
        if not (kept.was_zero or lowered.graph.inputs.keys().isdisjoint(kept.names.values()))
    ]


def numpy_inputs(prepared: Prepared, example: Arguments) -> dict[str, np.ndarray]:
    """The arrays of numbers among the arguments. No op on them can be seen."""
    given = prepared.root.leaves(prepared.root.without(prepared.training_inputs, example))
    return {
        name: x
        for name, x in given
        if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" and x.size
    }


def with_array(
    prepared: Prepared, example: Arguments, old: np.ndarray, new: np.ndarray
) -> Arguments:
    mapper = Mapper(lambda _, x: x, copies_empty=True, replaced=(old, new))
    return prepared.root.map_with(mapper, example)


def notes_on_labels(prepared: Prepared, example_inputs: Any, example: Arguments) -> list[str]:
    """Items at the end of the example that could have been meant for an optional argument."""
    root = prepared.root
    count = 0 if example_inputs is None else len(as_arguments(example_inputs).args)
    return [
        f"the example's item for {name!r} was taken for labels, and the file is made for "
        f"{name}={root.defaults[name]!r}. To make it an input, pass a dict of keywords."
        for name in root.positional[len(example.args) : count]
        if not isinstance(root.defaults.get(name, False), bool)
        and name not in prepared.training_inputs
    ]


def notes_on_arguments(
    prepared: Prepared, example: Arguments, traced: Trace, lowered: Lowered
) -> list[str]:
    """What the caller of the file cannot pass in, or does not get back."""
    returned, defaults = set(traced.outputs.values()), prepared.root.defaults
    notes = []
    if lost := [
        repr(name)
        for name, node in traced.written.items()
        if name in lowered.graph.inputs and node not in returned
    ]:
        notes.append(
            f"forward overwrites the argument {some_of(lost, 'argument')}, and the file does not. "
            "If that is a state, return its next value."
        )
    if numbers := [
        f"{name}={x:g}"
        for name, x in prepared.root.leaves(example)
        if isinstance(x, float) and x is not defaults.get(name)
    ]:
        notes.append(
            f"the file is made for {some_of(numbers, 'number')}, since only tensors become inputs"
        )
    return notes
