"""`verify`: `model.eval()` against the real runtime."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qat.batches import each_batch
from qat.divergence import first_differing_layer
from qat.errors import QatError, QatWarning
from qat.exporting import lower, require_data
from qat.feeding import run_calls, split_calls
from qat.plan.install import prepared_state
from qat.plan.lowering import Lowered, file_order
from qat.plan.prepared import Prepared
from qat.plan.scope import Arguments, evaluating
from qat.plan.structure import leaves
from qat.tflite import graph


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
    """Run the file on LiteRT, call after call with no reset, and compare it with `model.eval()`.

    Batches may have any size: they are fed to the file in pieces of its own batch size.
    """
    from qat.tflite.reader import read  # here, because training needs no LiteRT
    from qat.tflite.runtime import Runtime

    prepared = prepared_state(model)
    require_data(prepared)
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in prepared.model.parameters()):
        raise QatError("a 16-bit model rounds what eval() returns. Verify model.float().")
    stored = read(path)
    file, moved_ranks = stored.graph(), stored.metadata.get("channels_last_ranks", ())
    target = Runtime(stored.content)
    try:
        default: Runtime | None = Runtime(stored.content, reference=False)
    except QatError:
        default = None

    ours, theirs, first_layer = _Difference(), _Difference(), None
    lowered = None
    for arguments in each_batch(prepared, batches):
        if lowered is None:
            float_io = all(tensor.quantization is None for tensor in file.inputs.values())
            lowered = _lower_like(file, prepared, arguments, float_io, moved_ranks)
        given = dict(prepared.root.leaves(arguments))
        inputs = [_in_file_order(given[name], moved_ranks) for name in lowered.graph.inputs]
        if not all(x.isfinite().all() for x in inputs):
            raise QatError("a batch holds NaN or infinity, which an integer file cannot take")
        with torch.no_grad(), evaluating(prepared.model), warnings.catch_warnings():
            warnings.simplefilter("ignore", QatWarning)
            results = _named_results(prepared, arguments)
        expected = [_in_file_order(results[name], moved_ranks) for name in lowered.results.values()]

        calls = split_calls(file, inputs)
        actual = run_calls(target, file, calls, expected)
        before = ours.mismatches
        for step, want, got in zip(_output_steps(file), expected, actual, strict=True):
            ours.add(want, got, step)
        if default:
            for step, got, other in zip(
                _output_steps(file), actual, run_calls(default, file, calls, expected), strict=True
            ):
                theirs.add(got, other, step)
        if ours.mismatches > before and first_layer is None:
            traces = _traces(Runtime(stored.content, keep_all=True), calls)
            first_layer = first_differing_layer(lowered.graph, file, traces)

    return VerifyReport(
        elements=ours.elements,
        mismatches=ours.mismatches,
        max_lsb=ours.max_lsb,
        first_differing_layer=first_layer,
        target=prepared.config.target,
        default_mismatches=theirs.mismatches if default else None,
        default_max_lsb=theirs.max_lsb if default else None,
    )


def _traces(runtime: Any, calls: list[list[Tensor]]) -> Iterator[dict[str, Tensor]]:
    for call in calls:
        runtime(call)
        yield runtime.tensors()


def _named_results(prepared: Prepared, arguments: Arguments) -> dict[str, Tensor]:
    args, kwargs = prepared.root.without(tuple(prepared.config.training_inputs), arguments)
    return dict(leaves(prepared.model(*args, **kwargs)))


def _in_file_order(x: Tensor, moved_ranks: Sequence[int]) -> Tensor:
    return x.float().cpu().permute(file_order(x.dim(), moved_ranks))


def _lower_like(
    file: graph.Graph,
    prepared: Prepared,
    arguments: Arguments,
    float_io: bool,
    moved_ranks: Sequence[int],
) -> Lowered:
    """The model's graph at the file's batch size."""
    sizes = {name: tensor.shape[0] for name, tensor in file.inputs.items() if tensor.shape}
    first = next((x for n, x in prepared.root.leaves(arguments) if n in sizes), None)

    def resize(name: str, x: Tensor) -> Tensor:
        is_label = first is not None and x.shape[:1] == first.shape[:1]
        size = sizes.get(name, next(iter(sizes.values())) if is_label else None)
        return x if size is None or not x.dim() else x.new_zeros(size, *x.shape[1:])

    lowered = lower(prepared, prepared.root.map(resize, arguments), float_io, bool(moved_ranks))
    for kind in "inputs", "outputs":
        wanted, found = (
            [t.shape for t in getattr(g, kind).values()] for g in (file, lowered.graph)
        )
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
