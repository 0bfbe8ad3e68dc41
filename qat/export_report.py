"""What `export` tells its caller."""

import warnings
from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from qat.errors import QatWarning
from qat.ops.recurrent.cell import MOST_UNROLLED_STEPS, Cell, choose_form, form_at
from qat.ops.recurrent.layer import Recurrent
from qat.ops.recurrent.packing import Pack, Unpack
from qat.plan.lowering import Lowered
from qat.plan.prepared import Prepared
from qat.plan.scope import Arguments
from qat.tflite import graph
from qat.tflite.ops.activations import SOFTMAX_SUM_LIMIT, Softmax

_OPENERS = {
    "reference": (
        "from ai_edge_litert.interpreter import Interpreter, OpResolverType",
        "Interpreter({!r}, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)",
    ),
    "micro": ("from tflite_micro import runtime", "runtime.Interpreter.from_file({!r})"),
}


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
    """

    path: str
    bytes: int
    target: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    ops: dict[str, int]
    notes: tuple[str, ...]
    states: dict[str, str]

    def __str__(self) -> str:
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
                *(f"  note   {note}" for note in self.notes),
                f"Made for target {self.target!r}. Open it with:",
                *(f"  {line.format(self.path)}" for line in _OPENERS[self.target]),
            ]
        )


def make_report(
    path: str, size: int, prepared: Prepared, lowered: Lowered, example: Arguments
) -> ExportReport:
    return ExportReport(
        path=path,
        bytes=size,
        target=prepared.config.target,
        inputs=tuple(_info(*item) for item in lowered.graph.inputs.items()),
        outputs=tuple(_info(*item) for item in lowered.graph.outputs.items()),
        ops=dict(Counter(node.operator.code for node in lowered.graph.walk())),
        notes=(*_recurrent_notes(prepared, lowered), *_notes(prepared, lowered, example)),
        states=dict(lowered.states),
    )


def _recurrent_notes(prepared: Prepared, lowered: Lowered) -> list[str]:
    config, notes = prepared.config, []
    for step in lowered.plan.steps_of(Recurrent):
        assert step.layer is not None
        cell, steps = Cell(*step.layer.settings), lowered.values[step.index].shape[0]
        form, reason = choose_form(
            cell, config.target, config.recurrent_lowering, step.layer.quantized
        )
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
        f"{step.name} runs in float, as a rule asks; exactness ends there"
        for step in lowered.plan.steps
        if step.layer and not step.layer.quantized
    ]
    for node in lowered.graph.nodes:
        if isinstance(node.operator, Softmax) and node.operator.may_abort(node):
            notes.append(
                f"{node.output.name}: LiteRT aborts the process if {SOFTMAX_SUM_LIMIT} or more "
                "entries of a softmax are about equal. Consider exporting the logits."
            )
            warnings.warn(notes[-1], QatWarning, stacklevel=4)
    return notes
