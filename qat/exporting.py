"""`export`: a prepared model to a `.tflite` file."""

import os
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qat.batches import fit_arguments, float_type, last_seen
from qat.errors import QatError, QatWarning
from qat.files import write_atomically
from qat.plan.install import prepared_state
from qat.plan.lowering import Lowered, LoweringPass
from qat.plan.prepared import Prepared
from qat.plan.scope import Arguments, Interceptor, Scope, evaluating
from qat.plan.structure import tensors_in
from qat.tflite import graph
from qat.tflite.ops.activations import SOFTMAX_SUM_LIMIT, Softmax


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of the file. For int8, real = scale * (integer - zero_point)."""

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
    """What `export` wrote. `ops` counts the file's operators by name."""

    path: str
    bytes: int
    target: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    ops: dict[str, int]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(
            [
                f"{self.path}: {self.bytes:,} bytes",
                *(f"  input  {tensor}" for tensor in self.inputs),
                *(f"  output {tensor}" for tensor in self.outputs),
                "  ops    " + ", ".join(f"{count} {name}" for name, count in self.ops.items()),
                *(f"  note   {note}" for note in self.notes),
                f"Made for target {self.target!r}. Open it with:",
                "  from ai_edge_litert.interpreter import Interpreter, OpResolverType",
                f"  Interpreter({self.path!r}, "
                "experimental_op_resolver_type=OpResolverType.BUILTIN_REF)",
            ]
        )


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    io: str = "int",
    channels_last: bool = False,
    streaming: bool = False,
) -> ExportReport:
    """Write the file that computes what `model.eval()` does, and return a report.

    Shapes are the example's; with none, those last seen, at batch 1. Inputs and outputs keep
    PyTorch's order and shapes, unless `channels_last` moves the channels of feature maps to the
    last axis. `io="float"` adds QUANTIZE and DEQUANTIZE at the ends.
    """
    from qat.tflite.writer import serialize  # here, because training needs no LiteRT

    prepared = prepared_state(model)
    if io not in ("int", "float"):
        raise QatError(f"io={io!r} is not supported. Use 'int' or 'float'.")
    if streaming:
        raise QatError("streaming=True needs a recurrent layer, and none is covered yet")
    require_data(prepared)
    example = (
        last_seen(prepared) if example_inputs is None else fit_arguments(prepared, example_inputs)
    )

    def build(arguments: Arguments) -> tuple[Lowered, bytes]:
        lowered = lower(prepared, arguments, io == "float", channels_last)
        metadata = {"target": prepared.config.target, "channels_last_ranks": lowered.moved_ranks}
        return lowered, serialize(lowered.graph, metadata)

    try:
        lowered, content = build(example)
    except RuntimeError as error:
        if example_inputs is not None:
            raise
        raise QatError(f"forward fails at batch 1 ({error}). Pass example_inputs.") from error
    # Whatever the recording cannot see (NumPy in a hook, TorchScript, a counter) looks like a
    # constant. A real constant is the same for other data.
    if build(_other_data(prepared, example))[1] != content:
        raise QatError(
            "the model's constants changed from one call to the next, so the file would hold those "
            "of one input. Values that pass through NumPy, `.item()` or TorchScript, or that are "
            "kept between calls, cannot be exported. Compute them with tensor ops."
        )
    _check_hooks(prepared, example)
    write_atomically(path, content)

    return ExportReport(
        path=os.fspath(path),
        bytes=len(content),
        target=prepared.config.target,
        inputs=tuple(_info(*item) for item in lowered.graph.inputs.items()),
        outputs=tuple(_info(*item) for item in lowered.graph.outputs.items()),
        ops=dict(Counter(node.operator.code for node in lowered.graph.nodes)),
        notes=tuple(_notes(prepared, lowered, example)),
    )


def require_data(prepared: Prepared) -> None:
    is_all_float = any(not plan.range_names for plan in prepared.plans())
    if not (is_all_float or prepared.ranges.table[:, 2].any()):
        raise QatError(
            "the model has seen no data, so it has no ranges. Train it, call qat.calibrate, or "
            "load a checkpoint of the prepared model."
        )


def lower(
    prepared: Prepared, arguments: Arguments, float_io: bool = False, channels_last: bool = False
) -> Lowered:
    """The model's graph at the shapes of `arguments`."""
    root = prepared.root
    arguments = root.without(tuple(prepared.config.training_inputs), arguments)
    arguments = root.map(lambda _, x: x.to(float_type(prepared, x)), arguments)
    with (
        torch.no_grad(),
        evaluating(prepared.model),
        torch.autocast(prepared.device().type, enabled=False),
    ):
        plan = prepared.record(arguments)
        if not plan.outputs:
            raise QatError(
                "every result of forward depends on the labels, so there is nothing to export. "
                "Return the predictions too, or make the labels optional."
            )
        if unknown := prepared.ranges.unknown(plan):
            raise QatError(
                f"the range {unknown[0]!r} has seen no data. Train or calibrate the model with "
                "arguments that take the same path through forward."
            )
        return LoweringPass(prepared, plan, root, float_io, channels_last).lower(arguments)


def _other_data(prepared: Prepared, example: Arguments) -> Arguments:
    generator = torch.Generator().manual_seed(0)

    def noise(_: str, x: Tensor) -> Tensor:
        return (
            torch.rand(x.shape, generator=generator, device="cpu").to(x)
            if x.is_floating_point()
            else x
        )

    return prepared.root.map(noise, example)


class _Probe(Interceptor):
    """Notes what the outermost `forward` takes and returns."""

    def enter(self, scope: Scope, arguments: Arguments) -> Any:
        if scope.path:
            return super().enter(scope, arguments)
        self.taken = [tensor.clone() for tensor in tensors_in(arguments)]
        result = super().enter(scope, arguments)
        self.returned = [tensor.clone() for tensor in tensors_in(result)]
        return result


def _check_hooks(prepared: Prepared, example: Arguments) -> None:
    """The file is `forward`. Hooks on the model itself run outside it, and must only look."""
    model, probe = prepared.model, _Probe(prepared)
    if not (model._forward_hooks or model._forward_pre_hooks):
        return
    noise = _other_data(prepared, example)
    given = prepared.root.map(lambda _, x: x.clone(), noise)
    with torch.no_grad(), evaluating(model):
        result = probe.intercept(lambda: model(*given.args, **given.kwargs))
    if not (_equal(probe.taken, tensors_in(noise)) and _equal(probe.returned, tensors_in(result))):
        raise QatError(
            "a hook on the model itself changes its input or output, and the file would lack that. "
            "Move it into forward, or prepare nn.Sequential(model)."
        )


def _equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _info(name: str, tensor: graph.Tensor) -> TensorInfo:
    q = tensor.quantization
    return TensorInfo(
        name, tensor.shape, tensor.dtype, q.scale if q else None, q.zero_point if q else None
    )


def _notes(prepared: Prepared, lowered: Lowered, example: Arguments) -> list[str]:
    notes = [
        f"the argument {name!r} reaches no exported output, and is left out"
        for name, value in prepared.root.leaves(example)
        if isinstance(value, Tensor) and name not in lowered.graph.inputs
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
        is_softmax = isinstance(node.operator, Softmax) and node.output.quantization
        if is_softmax and node.output.shape[-1] >= SOFTMAX_SUM_LIMIT:
            notes.append(
                f"{node.output.name}: LiteRT aborts the process if {SOFTMAX_SUM_LIMIT} or more "
                "entries of a softmax are about equal. Consider exporting the logits."
            )
            warnings.warn(notes[-1], QatWarning, stacklevel=3)
    return notes
