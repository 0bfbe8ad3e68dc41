"""`export` checks its own work, on the rows that the model has kept."""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qat.checks.isolation import isolated as leaving_no_trace
from qat.checks.rows import as_exported, can_take, copied, window
from qat.checks.signal import check_signal
from qat.deploy.comparing import (
    Difference,
    evaluated_as_file,
    file_inputs,
    file_outputs,
    in_whole_calls,
    output_scales,
)
from qat.deploy.divergence import first_difference
from qat.deploy.signatures import signature_calls
from qat.deploy.variable_feeding import feeder_for
from qat.errors import QatError, QatWarning
from qat.execute.lowered import Lowered
from qat.intercept.forward import Arguments
from qat.model.prepared import Prepared
from qat.tflite.isolated import RuntimeFailure, isolated
from qat.tflite.runtime import Runtime

_MOST_CALLS = 4
_MOST_ACTIVATIONS = 2**19  # over those calls, since reference kernels are slow


class Checked(NamedTuple):
    mismatches: int | None = None
    snr_db: float | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


NOT_CHECKED = Checked(notes=("the file is unchecked, as check=False asks",))


def check_file(prepared: Prepared, content: bytes, lowered: Lowered, example: Arguments) -> Checked:
    """Raises if the file differs from `eval()` where it must not."""
    with leaving_no_trace(prepared), warnings.catch_warnings():
        warnings.simplefilter("ignore", QatWarning)
        calls = as_exported(prepared, prepared.observed.recent.calls, example)
    signal = check_signal(prepared, calls, lowered.plan)
    notes, mismatches = [], None
    if signal.weakest:
        notes.append(
            "noise adds up over the layers, though none loses the signal by itself. The weakest "
            f"is {signal.weakest}"
        )
    if not signal.rows:
        notes.append(
            "the file is unchecked: no rows of a training or calibration call are at hand. "
            "Call qat.verify on real batches"
        )
    elif obstacle := _obstacle(prepared):
        notes.append(f"the file is unchecked against eval(): {obstacle}")
    else:
        try:
            count = _count_in_signatures if lowered.signatures else _count_mismatches
            mismatches = count(prepared, content, lowered, example, signal.rows)
            if mismatches is None:
                notes.append("the file is unchecked against eval(): the example ends in its delay")
        except RuntimeFailure as error:
            raise QatError(f"nothing was written, because {error}") from None
    return Checked(mismatches, signal.snr_db, tuple(notes), tuple(signal.warnings))


def _obstacle(prepared: Prepared) -> str | None:
    if not prepared.target.is_installed:
        return f"that needs {prepared.target.interpreter.how_to_install}"
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in prepared.model.parameters()):
        return "a 16-bit model rounds what eval() returns"
    return None


def _count_mismatches(
    prepared: Prepared, content: bytes, lowered: Lowered, example: Arguments, rows: list[Arguments]
) -> int | None:
    from qat.tflite.reader import parse  # here, because training needs no LiteRT

    stored, target = parse(content), prepared.target
    file = stored.graph(target)
    feeder, difference = feeder_for(file, stored.metadata, target), Difference()
    is_promised = all(node.spec.quantized for node in lowered.plan.nodes if node.spec)
    with isolated(target, content) as child:
        for arguments in _in_the_files_shapes(prepared, lowered, example, rows):
            arguments = in_whole_calls(prepared, lowered, feeder, arguments)
            inputs = list(file_inputs(prepared, lowered, arguments).values())
            pieces = feeder.split(inputs, [None] * len(inputs))
            with leaving_no_trace(prepared), warnings.catch_warnings():
                warnings.simplefilter("ignore", QatWarning)
                results = file_outputs(lowered, evaluated_as_file(prepared, lowered, arguments))
            expected = list(feeder.reached(inputs, results).values())
            actual = feeder.run(Runtime(child.ask), pieces, expected)
            difference.add(_without_nan(expected, actual), actual, output_scales(file))
            if difference.mismatches and is_promised:
                layer = first_difference(target, content, lowered.graph, file, feeder, pieces)
                raise _refusal(prepared, difference, layer)
    return difference.mismatches if difference.elements else None


def _count_in_signatures(
    prepared: Prepared, content: bytes, lowered: Lowered, example: Arguments, rows: list[Arguments]
) -> int:
    from qat.tflite.reader import parse

    stored, difference = parse(content), Difference()
    is_promised = all(node.spec.quantized for node in lowered.plan.nodes if node.spec)
    with isolated(prepared.target, content) as child:
        runtime = Runtime(child.ask)
        for arguments in _in_the_files_shapes(prepared, lowered, example, rows):
            with leaving_no_trace(prepared), warnings.catch_warnings():
                warnings.simplefilter("ignore", QatWarning)
                calls = list(signature_calls(prepared, stored, arguments))
            for call in calls:
                runtime.select(*call.selection)
                expected = list(call.expected.values())
                actual = call.feeder.run(runtime, call.pieces, expected)
                difference.add(_without_nan(expected, actual), actual, call.scales)
                if difference.mismatches and is_promised:
                    raise _refusal(prepared, difference, f"the signature {call.selection[0]!r}")
    return difference.mismatches


def _without_nan(expected: list[Tensor], actual: list[Tensor]) -> list[Tensor]:
    """eval() keeps float's NaN, as for a row that is wholly masked. Integers have none."""
    return [torch.where(x != x, y, x) for x, y in zip(expected, actual, strict=True)]


def _refusal(prepared: Prepared, difference: Difference, place: str | None) -> QatError:
    return QatError(
        f"nothing was written, because the file differs from eval() on target "
        f"{prepared.target.name!r}: in {difference.mismatches:,} of {difference.elements:,} "
        f"elements{f', first at {place}' if place else ''}. Pass check=False to write "
        "it all the same, and examine it with qat.verify."
    )


def _in_the_files_shapes(
    prepared: Prepared, lowered: Lowered, example: Arguments, rows: list[Arguments]
) -> Iterator[Arguments]:
    """The example, filled with one part of the rows after another."""
    root, like = prepared.root, copied(prepared, example)
    real = root.plain_tensors(rows[0])
    # A streaming file is run from zero states.
    states = {node.name for node in lowered.plan.nodes if node.state == "given" and lowered.states}
    states |= lowered.states.keys()
    activations = sum(math.prod(node.shape) for node in lowered.plan.nodes)
    for turn in range(min(_MOST_CALLS, 1 + _MOST_ACTIVATIONS // max(1, activations))):

        def filled(name: str, x: Tensor, turn: int = turn) -> Tensor:
            source = real.get(name)
            if name in states:
                return torch.zeros_like(x)
            if source is None or source.dim() != x.dim() or not source.numel():
                return x.clone()
            return window(source, x.shape, turn).to(x)

        arguments = root.map(filled, like, unpack=True)
        if not can_take(prepared, arguments):  # such as positions beyond a shorter example's end
            yield like
            return
        yield arguments
        if all(real[n].shape == x.shape for n, x in root.plain_tensors(like).items() if n in real):
            return
