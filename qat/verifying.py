"""`verify`: `model.eval()` against the real runtime."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qat.batches import batch_axes, each_batch, resized
from qat.divergence import first_differing_layer
from qat.errors import QatError, QatWarning
from qat.exporting import lower, require_data
from qat.feeding import Feeder
from qat.plan.install import prepared_state
from qat.plan.lowering import Lowered, file_order
from qat.plan.prepared import Prepared
from qat.plan.scope import Arguments
from qat.plan.structure import plain_tensors
from qat.tflite import graph
from qat.tflite.executor import trace
from qat.tflite.ops import Softmax


@dataclass(frozen=True)
class VerifyReport:
    """Output elements compared, how many differ, and by how many steps at most.

    `mismatches` and `max_lsb` compare `eval()` with the target. The `default_` figures compare
    LiteRT's default interpreter with the target, and are None if it cannot run the file.
    """

    elements: int
    mismatches: int
    max_lsb: int
    first_differing_layer: str | None
    target: str
    default_mismatches: int | None
    default_max_lsb: int | None

    def __str__(self) -> str:
        text = f"{self.mismatches:,} of {self.elements:,} elements differ on target {self.target!r}"
        if self.mismatches:
            text += _extent(self.max_lsb)
        if self.first_differing_layer:
            text += f", first at {self.first_differing_layer}"
        if self.default_mismatches is None:
            return f"{text}. LiteRT's default interpreter cannot run the file."
        return (
            f"{text}. LiteRT's default interpreter differs from the target in "
            f"{self.default_mismatches:,}"
            f"{_extent(self.default_max_lsb) if self.default_mismatches else ''}."
        )


def _extent(max_lsb: int | None) -> str:
    return f", by up to {max_lsb} LSB" if max_lsb else ", all in float outputs"


@dataclass
class _Difference:
    elements: int = 0
    mismatches: int = 0
    max_lsb: int = 0

    def add(self, first: Tensor, second: Tensor, step: float | None) -> None:
        differs = first != second
        self.elements += differs.numel()
        if differs.any():
            self.mismatches += int(differs.sum())
            steps = ((first - second).abs().nan_to_num(0, 0) / step).max() if step else 0
            self.max_lsb = max(self.max_lsb, round(float(steps)), 1 if step else 0)


def verify(model: nn.Module, path: str | os.PathLike[str], batches: Iterable[Any]) -> VerifyReport:
    """Run the file on its target, call after call with no reset, and compare it with `eval()`.

    Batches may have any size: they are fed to the file in pieces of its own batch size.
    A streaming file takes each sequence frame by frame. Packed sequences count as full length.
    """
    from qat.tflite.reader import read  # here, because training needs no LiteRT
    from qat.tflite.runtime import Runtime, open_on

    prepared = prepared_state(model)
    require_data(prepared)
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in prepared.model.parameters()):
        raise QatError("a 16-bit model rounds what eval() returns. Verify model.float().")
    stored, root = read(path), prepared.root
    file, moved_ranks = (
        stored.graph(prepared.config.target),
        stored.metadata.get("channels_last_ranks", ()),
    )
    feeder, target = Feeder(file, stored.metadata), open_on(prepared.config.target, stored.content)
    try:
        default: Runtime | None = Runtime(stored.content, reference=False)
    except QatError:
        default = None

    ours, theirs, first_layer = _Difference(), _Difference(), None
    lowered, steps = None, _output_steps(file)
    for arguments, axes in _with_axes(prepared, each_batch(prepared, batches, file.inputs), feeder):
        given = root.plain_tensors(arguments)
        lowered = lowered or _lower_like(feeder, prepared, arguments, axes, moved_ranks)
        names = [name for name in lowered.graph.inputs if name not in lowered.states]
        inputs = [_in_file_order(given[name], moved_ranks) for name in names]
        ends = zip(inputs, feeder.inputs, strict=True)
        if not all(x.isfinite().all() for x, tensor in ends if tensor.dtype != "bool"):
            raise QatError("a batch holds NaN or infinity, which an integer file cannot take")
        if feeder.stream and any(
            s.state == "given" and s.name in given and given[s.name].any()
            for s in lowered.plan.steps
        ):
            raise QatError(
                "a streaming file is verified from zero states. Leave them out of the batch."
            )
        with prepared.as_in_a_file(), warnings.catch_warnings():
            warnings.simplefilter("ignore", QatWarning)
            results = _named_results(prepared, arguments)
        expected = [_in_file_order(results[name], moved_ranks) for name in lowered.results.values()]

        orders = {name: file_order(given[name].dim(), moved_ranks) for name in names}
        pieces = feeder.split(
            inputs, [orders[n].index(axes[n]) if n in axes else None for n in names]
        )
        _refuse_aborts(file, feeder, pieces)
        actual, before = feeder.run(target, pieces, expected), ours.mismatches
        for want, got, step in zip(expected, actual, steps, strict=False):
            ours.add(want, got, step)
        others = feeder.run(default, pieces, expected) if default else []
        for got, other, step in zip(actual, others, steps, strict=False):
            theirs.add(got, other, step)
        if ours.mismatches > before and first_layer is None:
            runtime = open_on(prepared.config.target, stored.content, keep_all=True)
            first_layer = first_differing_layer(
                lowered.graph, file, _traces(runtime, feeder, pieces)
            )

    return VerifyReport(
        elements=ours.elements,
        mismatches=ours.mismatches,
        max_lsb=ours.max_lsb,
        first_differing_layer=first_layer,
        target=prepared.config.target,
        default_mismatches=theirs.mismatches if default else None,
        default_max_lsb=theirs.max_lsb if default else None,
    )


def _with_axes(
    prepared: Prepared, batches: Iterable[Arguments], feeder: Feeder
) -> Iterator[tuple[Arguments, dict[str, int]]]:
    """Each batch at full length, with its batch axes.

    An output that merges the batch with an earlier axis cannot be put together from pieces. A
    time-major batch is then handed to the model itself in pieces.
    """
    root = prepared.root
    for batch in batches:
        arguments = root.map(lambda _, x: x, batch, unpack=True)
        axes, given = batch_axes(prepared, arguments), root.plain_tensors(arguments)
        first = next((t for t in feeder.inputs if 0 < axes.get(t.name, 0) < len(t.shape)), None)
        if first is None or all(len(t.shape) > 2 for t in feeder.outputs):
            yield arguments, axes
            continue
        size, total = (x.shape[axes[first.name]] for x in (first, given[first.name]))
        for index in range(math.ceil(total / size)):
            parts = {name: given[name].split(size, axis)[index] for name, axis in axes.items()}
            yield root.map(parts.get, arguments, unpack=True), axes


def _refuse_aborts(file: graph.Graph, feeder: Feeder, pieces: list[list[Tensor]]) -> None:
    """Look with the executor for a softmax at which the runtime would end the process."""
    risky = [
        (n.operator, n)
        for n in file.nodes
        if isinstance(n.operator, Softmax) and n.operator.may_abort(n)
    ]

    def rehearse(inputs: Sequence[Tensor]) -> list[Tensor]:
        values = trace(file, inputs)
        for softmax, node in risky:
            if softmax.aborts(node, values[node.inputs[0]]):
                raise QatError(
                    f"{node.output.name}: on these batches the softmax is so wide and flat that "
                    "the runtime would abort the process. Export the logits instead."
                )
        return [values[tensor] for tensor in file.outputs.values()]

    if risky and all(any(t.dtype != "float32" for t in (*n.inputs, n.output)) for n in file.nodes):
        for piece in pieces:
            feeder.call(rehearse, piece)


def _traces(
    runtime: Any, feeder: Feeder, pieces: list[list[Tensor]]
) -> Iterator[dict[str, Tensor]]:
    for piece in pieces:
        feeder.call(runtime, piece)
        yield runtime.tensors()


def _named_results(prepared: Prepared, arguments: Arguments) -> dict[str, Tensor]:
    args, kwargs = prepared.root.without(tuple(prepared.config.training_inputs), arguments)
    return plain_tensors(prepared.model(*args, **kwargs))


def _in_file_order(x: Tensor, moved_ranks: Sequence[int]) -> Tensor:
    x = x.float() if x.is_floating_point() else x
    return x.cpu().permute(file_order(x.dim(), moved_ranks))


def _lower_like(
    feeder: Feeder,
    prepared: Prepared,
    arguments: Arguments,
    axes: dict[str, int],
    moved_ranks: Sequence[int],
) -> Lowered:
    """The model's graph at the file's batch size and, if it streams, on one frame."""
    ends = {tensor.name: tensor for tensor in feeder.inputs}
    sizes = (
        t.shape[file_order(len(t.shape), moved_ranks).index(axes[n])]
        for n, t in ends.items()
        if axes.get(n, len(t.shape)) < len(t.shape)
    )
    arguments = resized(prepared, arguments, axes, next(sizes, 1))
    if feeder.stream:
        times = zip(feeder.inputs, feeder.stream.inputs, strict=True)
        own = {t.name: file_order(len(t.shape), moved_ranks)[a] for t, a in times if a is not None}
        arguments = resized(prepared, arguments, own, 1)
    float_io = all(tensor.quantization is None for tensor in (*feeder.inputs, *feeder.outputs))
    lowered = lower(prepared, arguments, float_io, bool(moved_ranks), bool(feeder.stream))
    for kind in "inputs", "outputs":
        wanted = [tensor.shape for tensor in (*getattr(feeder, kind), *feeder.states)]
        found = [tensor.shape for tensor in getattr(lowered.graph, kind).values()]
        if wanted != found:
            raise QatError(
                f"the file's {kind} have shapes {wanted}, and the model's on these batches have "
                f"{found}. Export the model at the shapes to be verified."
            )
    return lowered


def _output_steps(file: graph.Graph) -> list[float | None]:
    """The size of one LSB of each output. An output that was never an integer has none."""
    sources = {
        n.output: n.inputs[0] for n in file.nodes if n.operator.code in ("DEQUANTIZE", "RESHAPE")
    }
    steps = []
    for tensor in file.outputs.values():
        while not tensor.quantization and tensor in sources:
            tensor = sources[tensor]
        steps.append(tensor.q.scale if tensor.quantization else None)
    return steps
