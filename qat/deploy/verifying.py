"""`verify`: `model.eval()` against the real runtime."""

import contextlib
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qat.batches import each_batch, resized
from qat.deploy.divergence import first_differing_layer
from qat.deploy.exporting import lower, require_data
from qat.deploy.feeding import Feeder
from qat.errors import QatError, QatWarning
from qat.execute.modes.export import Lowered, file_order
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import plain_tensors
from qat.model.install import prepared_state
from qat.model.prepared import Prepared
from qat.targets import TARGETS
from qat.tflite import graph
from qat.tflite.checksum import is_intact
from qat.tflite.isolated import RuntimeFailure, isolated
from qat.tflite.ops import Softmax
from qat.tflite.runtime import Runtime
from qat.tflite.target import Target

if TYPE_CHECKING:
    from qat.tflite.reader import StoredModel


@dataclass(frozen=True)
class Distance:
    """How far a runtime is from the target. If it cannot run the file, there is only `failure`."""

    mismatches: int | None
    max_lsb: int | None
    failure: str | None = None

    def __str__(self) -> str:
        if self.mismatches:
            return f"differs from the target in {self.mismatches:,}{_extent(self.max_lsb)}"
        return self.failure or "equals the target"


@dataclass(frozen=True)
class VerifyReport:
    """Output elements compared, how many differ, and by how many steps at most.

    `mismatches` and `max_lsb` compare `eval()` with the target. `others` compares each other
    installed runtime with the target.
    """

    elements: int
    mismatches: int
    max_lsb: int
    first_differing_layer: str | None
    target: str
    others: dict[str, Distance]

    def __str__(self) -> str:
        text = f"{self.mismatches:,} of {self.elements:,} elements differ on target {self.target!r}"
        if self.mismatches:
            text += _extent(self.max_lsb)
        if self.first_differing_layer:
            text += f", first at {self.first_differing_layer}"
        return "\n".join([f"{text}.", *(f"  {n:9}  {each}" for n, each in self.others.items())])


def _extent(max_lsb: int | None) -> str:
    return f", by up to {max_lsb} LSB" if max_lsb else ", all in float outputs"


@dataclass
class _Difference:
    elements: int = 0
    mismatches: int = 0
    max_lsb: int = 0

    def add(self, firsts: list[Tensor], seconds: list[Tensor], scales: list[float | None]) -> None:
        for first, second, scale in zip(firsts, seconds, scales, strict=False):
            differs = first != second
            self.elements += differs.numel()
            if differs.any():
                self.mismatches += int(differs.sum())
                lsb = ((first - second).abs().nan_to_num(0, 0) / scale).max() if scale else 0
                self.max_lsb = max(self.max_lsb, round(float(lsb)), 1 if scale else 0)


class _Other(contextlib.ExitStack):
    """A runtime that is not the target. Its failure is a finding, and no error."""

    def __init__(self, target: Target, content: bytes) -> None:
        super().__init__()
        self._difference, self._failure = _Difference(), ""
        try:
            self._runtime = Runtime(self.enter_context(isolated(target, content, foreign=True)).ask)
        except RuntimeFailure as error:
            self._failure = str(error)

    def compare(
        self,
        feeder: Feeder,
        pieces: list[list[Tensor]],
        wanted: list[Tensor],
        scales: list[float | None],
    ) -> None:
        if not self._failure:
            try:
                self._difference.add(wanted, feeder.run(self._runtime, pieces, wanted), scales)
            except QatError as error:
                self._failure = str(error)

    def distance(self) -> Distance:
        if self._failure:
            return Distance(None, None, self._failure)
        return Distance(self._difference.mismatches, self._difference.max_lsb)


def verify(model: nn.Module, path: str | os.PathLike[str], batches: Iterable[Any]) -> VerifyReport:
    """Run the file on its target, call after call with no reset, and compare it with `eval()`.

    Batches may have any size: they are fed to the file in pieces of its own batch size.
    A streaming file takes each sequence frame by frame. Packed sequences count as full length.
    Each runtime has a process of its own, so one that aborts does not end the caller's.
    """
    from qat.tflite.reader import read  # here, because training needs no LiteRT

    prepared = prepared_state(model)
    require_data(prepared)
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in prepared.model.parameters()):
        raise QatError("a 16-bit model rounds what eval() returns. Verify model.float().")
    stored = read(path)
    if not is_intact(stored.content):  # a damaged size or loop count could take any time or memory
        raise QatError(
            f"{path} is damaged, or another program has written it: it lacks the checksum of "
            "qat.export. Verify the file as it was exported."
        )
    file, target = stored.graph(prepared.target), prepared.target
    try:
        with isolated(target, stored.content) as child, contextlib.ExitStack() as stack:
            others = {
                name: stack.enter_context(_Other(other, stored.content))
                for name, other in TARGETS.items()
                if other is not target and other.is_installed
            }
            return _compare(prepared, stored, file, batches, Runtime(child.ask), others)
    except RuntimeFailure as error:
        raise QatError(f"{error}{_likely_cause(file, stored.metadata, target)}") from None


def _likely_cause(file: graph.Graph, metadata: dict[str, Any], target: Target) -> str:
    if TARGETS.get(metadata["target"]) is not target:
        return f". The file was made for target {metadata['target']!r}; export it again."
    for node in file.walk():
        if isinstance(node.operator, Softmax) and node.operator.may_abort(node):
            return (
                f". It would abort where the softmax {node.output.name} is wide and flat. "
                "Export the logits instead."
            )
    return ""


def _compare(
    prepared: Prepared,
    stored: "StoredModel",
    file: graph.Graph,
    batches: Iterable[Any],
    target: Runtime,
    others: dict[str, _Other],
) -> VerifyReport:
    root, feeder = prepared.root, Feeder(file, stored.metadata, prepared.target)
    moved_ranks = stored.metadata["channels_last_ranks"]
    ours, first_layer, lowered, scales = _Difference(), None, None, _output_scales(file)
    for arguments, axes in _with_axes(prepared, each_batch(prepared, batches, file.inputs), feeder):
        given = root.plain_tensors(arguments)
        lowered = lowered or _lower_like(feeder, prepared, arguments, axes, moved_ranks)
        names = [name for name in lowered.graph.inputs if name not in lowered.states]
        inputs = [_in_file_order(given[name], moved_ranks) for name in names]
        data = lowered.plan.modules[""].arguments  # and not masks, which may hold minus infinity
        if not all(given[name].isfinite().all() for name in names if name in data):
            raise QatError("a batch holds NaN or infinity, which an integer file cannot take")
        if feeder.stream and any(
            s.state == "given" and s.name in given and given[s.name].any()
            for s in lowered.plan.nodes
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
        actual, before = feeder.run(target, pieces, expected), ours.mismatches
        ours.add(expected, actual, scales)
        for other in others.values():
            other.compare(feeder, pieces, actual, scales)
        if ours.mismatches > before and first_layer is None:
            with isolated(prepared.target, stored.content, keep_all=True) as child:
                traces = _traces(Runtime(child.ask), feeder, pieces)
                first_layer = first_differing_layer(lowered.graph, file, traces)

    return VerifyReport(
        elements=ours.elements,
        mismatches=ours.mismatches,
        max_lsb=ours.max_lsb,
        first_differing_layer=first_layer,
        target=prepared.config.target,
        others={name: other.distance() for name, other in others.items()},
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
        axes, given = prepared.batch_axes(arguments), root.plain_tensors(arguments)
        first = next((t for t in feeder.inputs if 0 < axes.get(t.name, 0) < len(t.shape)), None)
        if first is None or all(len(t.shape) > 2 for t in feeder.outputs):
            yield arguments, axes
            continue
        size, total = (x.shape[axes[first.name]] for x in (first, given[first.name]))
        for index in range(math.ceil(total / size)):
            parts = {name: given[name].split(size, axis)[index] for name, axis in axes.items()}
            yield root.map(parts.get, arguments, unpack=True), axes


def _traces(
    runtime: Runtime, feeder: Feeder, pieces: list[list[Tensor]]
) -> Iterator[dict[str, Tensor]]:
    for piece in pieces:
        feeder.call(runtime, piece)
        yield runtime.tensors()


def _named_results(prepared: Prepared, arguments: Arguments) -> dict[str, Tensor]:
    args, kwargs = prepared.root.without(prepared.training_inputs, arguments)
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


def _output_scales(file: graph.Graph) -> list[float | None]:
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
