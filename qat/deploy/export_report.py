"""What `export` tells its caller."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from qat.errors import QatWarning
from qat.ops.recurrent.cell import MOST_UNROLLED_STEPS, choose_form, form_at
from qat.ops.recurrent.layer import Recurrent
from qat.ops.recurrent.packing import Pack, Unpack
from qat.ops.shape import Concatenate
from qat.plan.lowering import Lowered
from qat.plan.prepared import Prepared
from qat.plan.scope import Arguments
from qat.plan.sites import Step
from qat.tflite import graph
from qat.tflite.arena import measure_arena
from qat.tflite.c_array import is_source, prefix
from qat.tflite.ops.activations import SOFTMAX_SUM_LIMIT, Softmax
from qat.tflite.runtime import installed

_FEWEST_LEVELS = 16
_OPENERS = {
    "reference": (
        "from ai_edge_litert.interpreter import Interpreter, OpResolverType",
        "Interpreter({!r}, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)",
    ),
    "xnnpack": ("from ai_edge_litert.interpreter import Interpreter", "Interpreter({!r})"),
    "micro": (
        "from tflite_micro import runtime",
        "runtime.Interpreter.from_file({!r}, arena_size={})",
    ),
}
_SOURCE_OPENER = (
    "{0}_resolver resolver;",
    "{0}_add_ops(resolver);",
    "tflite::MicroInterpreter interpreter(tflite::GetModel({0}_data), resolver, arena, size);",
)


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of the file. If it has a scale, real = scale * (integer - zero_point)."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: float | None
    zero_point: int | None

    def __str__(self) -> str:
        quantization = (
            f", scale {self.scale:.9g}, zero point {self.zero_point}" if self.scale else ""
        )
        return f"{self.name}: {self.dtype}{list(self.shape)}{quantization}"


@dataclass(frozen=True)
class ExportReport:
    """What `export` wrote. `ops` counts the file's operators by name.

    For a streaming file, `states` maps each state's input to the output that feeds it at the next
    call. A sequence starts with each state filled with its zero point.

    `arena_bytes` is TensorFlow Lite Micro's tensor arena, if that is the target and is installed.
    It is measured with this host's 64-bit pointers, so a 32-bit device needs somewhat less.
    """

    path: str
    bytes: int
    target: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    ops: dict[str, int]
    notes: tuple[str, ...]
    states: dict[str, str]
    arena_bytes: int | None

    def __str__(self) -> str:
        opener = [line.format(self.path, self.arena_bytes) for line in _OPENERS[self.target]]
        if is_source(self.path):
            opener = [line.format(prefix(self.path)) for line in _SOURCE_OPENER]
        arena = f"  arena  {self.arena_bytes or 0:,} bytes with 64-bit pointers; less with 32-bit"
        return "\n".join(
            [
                f"{self.path}: {self.bytes:,} bytes",
                *(f"  input  {tensor}" for tensor in self.inputs),
                *(f"  output {tensor}" for tensor in self.outputs),
                *(
                    f"  state  {new} feeds {old}; start at its zero point"
                    for old, new in self.states.items()
                ),
                "  ops    " + ", ".join(f"{count} {name}" for name, count in self.ops.items()),
                *([arena] if self.arena_bytes else []),
                *(f"  note   {note}" for note in self.notes),
                f"Made for target {self.target!r}. Open it with:",
                *(f"  {line}" for line in opener),
            ]
        )


def make_report(
    path: str, content: bytes, prepared: Prepared, lowered: Lowered, example: Arguments
) -> ExportReport:
    arena, arena_notes = _arena(content) if prepared.config.target == "micro" else (None, [])
    return ExportReport(
        path=path,
        bytes=len(content),
        target=prepared.config.target,
        inputs=tuple(_info(*item) for item in lowered.graph.inputs.items()),
        outputs=tuple(_info(*item) for item in lowered.graph.outputs.items()),
        ops=dict(Counter(node.operator.code for node in lowered.graph.walk())),
        notes=(
            *_recurrent_notes(prepared, lowered),
            *_notes(prepared, lowered, example),
            *arena_notes,
        ),
        states=dict(lowered.states),
        arena_bytes=arena,
    )


def _arena(content: bytes) -> tuple[int | None, list[str]]:
    if "micro" not in installed():
        return None, ["the arena is not measured, since the tflite-micro package is not installed"]
    return measure_arena(content), []


def _recurrent_notes(prepared: Prepared, lowered: Lowered) -> list[str]:
    config, notes = prepared.config, []
    for step in lowered.plan.steps_of(Recurrent):
        assert step.layer is not None
        steps = lowered.values[step.index].shape[0]
        form, reason = choose_form(step.layer, config.recurrent_lowering)
        if form == "portable":
            reason += f", and sequences of over {MOST_UNROLLED_STEPS} steps take a loop"
        notes.append(f"{step.name} is lowered as {form_at(step.layer, steps)!r}: {reason}")
    if lowered.plan.steps_of((Pack, Unpack)):
        notes.append("the model packs its input; the file takes plain sequences at full length")
    return list(dict.fromkeys(notes))


def _info(name: str, tensor: graph.Tensor) -> TensorInfo:
    q = tensor.quantization
    return TensorInfo(
        name, tensor.shape, tensor.dtype, q.scale if q else None, q.zero_point if q else None
    )


def _notes(prepared: Prepared, lowered: Lowered, example: Arguments) -> list[str]:
    replaced = [step.name for step in lowered.plan.steps if step.state and lowered.states]
    notes = [
        f"the argument {name!r} reaches no exported output, and is left out"
        for name, value in prepared.root.leaves(example)
        if isinstance(value, Tensor) and name not in (*lowered.graph.inputs, *replaced)
    ]
    notes += [
        f"the result {name!r} is a loss or a constant, and is left out"
        for name in lowered.plan.left_out
    ]
    notes += [
        f"{step.name} ({step.layer.op}) runs in float; exactness ends there"
        for step in lowered.plan.steps
        if step.layer and not step.layer.quantized
    ]
    notes += [
        f"the mask {name!r} is bool in the file, true where it is not zero"
        for name, value in prepared.root.leaves(example)
        if name in lowered.graph.inputs
        and lowered.graph.inputs[name].dtype == "bool"
        and value.dtype != torch.bool
    ]
    for note in *_crowded(prepared, lowered), *_mismatched_states(lowered):
        notes.append(note)
        warnings.warn(note, QatWarning, stacklevel=4)
    for node in lowered.graph.nodes:
        if isinstance(node.operator, Softmax) and node.operator.may_abort(node):
            notes.append(
                f"{node.output.name}: LiteRT aborts the process if {SOFTMAX_SUM_LIMIT} or more "
                "entries of a softmax are about equal. Consider exporting the logits."
            )
            warnings.warn(notes[-1], QatWarning, stacklevel=4)
    return notes


def _crowded(prepared: Prepared, lowered: Lowered) -> list[str]:
    """Inputs of a concatenation that its one scale leaves few levels."""
    steps, rows, notes = lowered.plan.steps, prepared.ranges.as_dict(), []

    def span(step: Step) -> float:
        if step.fixed:
            return step.fixed.scale * (2**step.fixed.bits - 1)
        if step.observes:
            return float(rows[step.observes][1].clamp(min=0) - rows[step.observes][0].clamp(max=0))
        return max((span(steps[index]) for index in step.inputs if index is not None), default=0)

    for step in lowered.plan.steps_of(Concatenate):
        q = lowered.values[step.index].quantization
        for source in (steps[index] for index in step.inputs if index is not None):
            if q and 0 < (levels := span(source) / q.scale) < _FEWEST_LEVELS:
                notes.append(
                    f"{step.name} has one scale for all its inputs, which leaves {source.name} "
                    f"only {math.ceil(levels)} levels. Return them as separate outputs, or bring "
                    "them to similar ranges before joining them."
                )
    return list(dict.fromkeys(notes))


def _mismatched_states(lowered: Lowered) -> list[str]:
    """Arguments that are only states, and come back in their shape but not as the same integers."""
    steps, layers = lowered.plan.steps, lowered.plan.steps_of(Recurrent)

    def arguments_behind(indices: set[int | None]) -> set[str]:
        names, pending = set(), [index for index in indices if index is not None]
        while pending:
            step = steps[pending.pop()]
            names.update([step.name] if step.layer is None else [])
            new = {*step.inputs} - indices if step not in layers else set()
            indices |= new
            pending += [index for index in new if index is not None]
        return names

    states = arguments_behind({i for step in layers for i in step.inputs[1:]})
    states -= arguments_behind({step.inputs[0] for step in layers})
    notes = []
    for name in sorted(states & lowered.graph.inputs.keys()):
        tensor, outputs = lowered.graph.inputs[name], lowered.graph.outputs.values()
        alike = [other.quantization for other in outputs if other.shape == tensor.shape]
        if (
            alike
            and tensor.quantization
            and (
                tensor.quantization not in alike
                or not any(s.name == name and s.state for s in steps)
            )
        ):
            notes.append(
                f"the state {name!r} does not come back at the scale that it goes in, so its "
                "integers cannot be fed back. Pass each state unchanged, in a tensor of its own."
            )
    return notes
