"""`verify`: `model.eval()` against the real runtime."""

import contextlib
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from qat.batches import each_batch, for_the_file
from qat.checks.distance import OutputNoise, describe_distance, float_results
from qat.deploy.comparing import (
    Difference,
    evaluated,
    evaluated_as_file,
    file_inputs,
    file_outputs,
    in_whole_calls,
    output_scales,
)
from qat.deploy.divergence import first_difference
from qat.deploy.feedback import fed_back_pairs
from qat.deploy.feeding import Feeder
from qat.deploy.lowering import require_data
from qat.deploy.signatures import signature_calls
from qat.deploy.stored_shapes import lower_like, with_batch_axes
from qat.deploy.variable_feeding import VariableFeeder, feeder_for
from qat.errors import QatError, QatWarning
from qat.execute.lowered import Lowered, file_order
from qat.intercept.forward import Arguments
from qat.model.install import prepared_state
from qat.model.prepared import Prepared
from qat.model.sharded import with_whole_weights
from qat.targets import RUNTIMES, TARGETS
from qat.tflite import graph
from qat.tflite.isolated import RuntimeFailure, isolated, release_on
from qat.tflite.ops import Softmax
from qat.tflite.runtime import Runtime
from qat.tflite.target import Target

if TYPE_CHECKING:
    from qat.tflite.reader import StoredModel


@dataclass(frozen=True)
class Distance:
    """How far another runtime is from the target.

    Attributes:
        mismatches: How many elements differ, or None if it cannot run the file.
        max_lsb: The largest difference, in steps, or None.
        failure: Why it cannot run the file, or None.
    """

    mismatches: int | None
    max_lsb: int | None
    failure: str | None = None

    def __str__(self) -> str:
        if self.mismatches:
            return f"differs from the target in {self.mismatches:,}{_extent(self.max_lsb)}"
        return self.failure or "equals the target"


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found. It prints as a line for each runtime.

    Attributes:
        elements: How many output elements were compared.
        mismatches: How many of them differ between `eval()` and the target.
        max_lsb: The largest difference, in steps.
        first_differing_layer: The layer where the difference starts, or None.
        target: The target that was compared with `eval()`.
        others: A `Distance` for each other installed runtime, by name.
        snr_db: The signal-to-noise ratio of the file's worst output against the float model.
        release: The runtime and processor of another Python, or None.
    """

    elements: int
    mismatches: int
    max_lsb: int
    first_differing_layer: str | None
    target: str
    others: dict[str, Distance]
    snr_db: float | None = None
    release: str | None = None

    def __str__(self) -> str:
        text = f"{self.mismatches:,} of {self.elements:,} elements differ on target {self.target!r}"
        if self.release:
            text += f" ({self.release})"
        if self.mismatches:
            text += _extent(self.max_lsb)
        if self.first_differing_layer:
            text += f", first at {self.first_differing_layer}"
        if self.snr_db is not None:
            text += f". The file is {describe_distance(self.snr_db)}"
        return "\n".join([f"{text}.", *(f"  {n:9}  {each}" for n, each in self.others.items())])


def _extent(max_lsb: int | None) -> str:
    return f", by up to {max_lsb} LSB" if max_lsb else ", all in float outputs"


class _Main(NamedTuple):
    """The runtime that is compared with `eval()`."""

    target: Target
    python: str | None
    runtime: Runtime


class _Other(contextlib.ExitStack):
    """A runtime that is not the target. Its failure is a finding, and no error."""

    def __init__(self, target: Target, content: bytes, python: str | None) -> None:
        super().__init__()
        self._difference, self._failure = Difference(), ""
        try:
            child = self.enter_context(isolated(target, content, foreign=True, python=python))
            self._runtime = Runtime(child.ask)
        except RuntimeFailure as error:
            self._failure = str(error)

    def compare(
        self,
        feeder: Feeder,
        pieces: list[list[Tensor]],
        wanted: list[Tensor],
        scales: list[float | None],
        is_repeat: bool,
    ) -> None:
        if not self._failure:
            try:
                actual = feeder.run(self._runtime, pieces, wanted)
                self._difference.add(wanted, actual, scales, is_repeat)
            except QatError as error:
                self._failure = str(error)

    def select(self, *selection: Any) -> None:
        if not self._failure:
            try:
                self._runtime.select(*selection)
            except QatError as error:
                self._failure = str(error)

    def distance(self) -> Distance:
        if self._failure:
            return Distance(None, None, self._failure)
        return Distance(self._difference.mismatches, self._difference.max_lsb)


@with_whole_weights
def verify(
    model: nn.Module,
    path: str | os.PathLike[str],
    batches: Iterable[Any],
    *,
    python: str | os.PathLike[str] | None = None,
) -> VerifyReport:
    """Run a file on the real runtimes, call after call with no reset, and compare it with `eval()`.

    A streaming file takes each sequence frame by frame. Packed sequences count as full length.
    Where `forward` takes and returns a state, each batch runs again with the state fed back. A
    state that the model or the file keeps starts at zero, and goes on from batch to batch. Each
    runtime has a process of its own, so one that aborts does not end the caller's.

    Args:
        model: The prepared float32 model that the file was exported from.
        path: The file, as `export` wrote it.
        batches: An iterable of batches of any size. They are fed in pieces of the file's batch
            size.
        python: Another Python's executable, such as an emulated one or one with an older release.
            The file then runs on the runtimes that it has. If the target's is not among them, the
            first of them takes its place, and is the report's `target`.

    Returns:
        A `VerifyReport`. Mismatches are counted there, and raise nothing.

    Raises:
        QatError: The file is damaged, the batches do not fit it, or the target's runtime is not
            installed or fails.

    Example:
        >>> model, batches = qat.prepare(nn.Linear(8, 2)), [torch.randn(16, 8)]
        >>> qat.calibrate(model, batches)
        >>> found = qat.verify(model, qat.export(model, "model.tflite").path, batches)
        >>> found.mismatches, found.elements
        (0, 32)
    """
    from qat.tflite.reader import read  # here, because training needs no LiteRT

    prepared = prepared_state(model)
    require_data(prepared)
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in prepared.model.parameters()):
        raise QatError("a 16-bit model rounds what eval() returns. Verify model.float().")
    stored = read(path)
    if not stored.is_as_exported:  # a damaged size or loop count could take any time or memory
        raise QatError(
            f"{path} is damaged, or another program has written it: it lacks the checksum of "
            "qat.export. Verify the file as it was exported, or with only TFLite metadata added."
        )
    if not isinstance(python, (str, os.PathLike, type(None))) or python == "":
        raise QatError(f"python= is the path of a Python's executable, not {python!r}")
    file, python = stored.graph(prepared.target), None if python is None else os.fspath(python)
    target, *rest = _runtimes(prepared.target, python)
    rest = [each for each in rest if not (each.is_embedded and "signatures" in stored.metadata)]
    try:
        with contextlib.ExitStack() as stack:
            child = stack.enter_context(isolated(target, stored.content, python=python))
            others = {r.name: stack.enter_context(_Other(r, stored.content, python)) for r in rest}
            main = _Main(target, python, Runtime(child.ask))
            report = _Comparison(prepared, stored, file, main, others).run(batches)
    except RuntimeFailure as error:
        raise QatError(f"{error}{_likely_cause(file, stored.metadata, prepared.target)}") from None
    return replace(report, release=python and release_on(python, target))


def _runtimes(own: Target, python: str | None) -> list[Target]:
    """Those to run the file on, the one to compare with `eval()` first."""
    known = {runtime.name for runtime in RUNTIMES}
    others = [other for name, other in TARGETS.items() if other is not own and name in known]
    if python is None:
        return [own, *(other for other in others if other.is_installed)]
    if found := [each for each in (own, *others) if release_on(python, each)]:
        return found
    raise QatError(f"{python} has no runtime. It needs {own.interpreter.how_to_install}")


def _likely_cause(file: graph.Graph, metadata: dict[str, Any], target: Target) -> str:
    if TARGETS.get(metadata["target"]) is not target:
        return f". The file was made for target {metadata['target']!r}; export it again."
    for node in file.walk():
        if isinstance(node.operator, Softmax) and node.operator.may_abort(node):
            return (
                f". It would abort where the softmax {node.output.name} is wide and flat. "
                "Export it again with this release."
            )
    return ""


class _Comparison:
    """Adds up, call by call, how the file differs from `eval()`, from float and on the others."""

    def __init__(
        self,
        prepared: Prepared,
        stored: "StoredModel",
        file: graph.Graph,
        main: _Main,
        others: dict[str, _Other],
    ) -> None:
        self.prepared, self.stored, self.file = prepared, stored, file
        self.main, self.others = main, others
        self.feeder = feeder_for(file, stored.metadata, prepared.target)
        is_carried = isinstance(self.feeder, VariableFeeder) and not self.feeder.stream
        self._variables = cast(VariableFeeder, self.feeder) if is_carried else None
        self.moved_ranks = stored.metadata["channels_last_ranks"]
        self.difference, self.to_float = Difference(), OutputNoise()
        self.first_layer: str | None = None
        # For states that go from batch to batch: their values in `eval()`, and in float.
        self._states: tuple[dict[str, Tensor], dict[str, Tensor]] = {}, {}

    def run(self, batches: Iterable[Any]) -> VerifyReport:
        if "signatures" in self.stored.metadata:
            self._run_signatures(batches)
        else:
            self._run_whole(batches)
        return VerifyReport(
            elements=self.difference.elements,
            mismatches=self.difference.mismatches,
            max_lsb=self.difference.max_lsb,
            first_differing_layer=self.first_layer,
            target=self.main.target.name,
            others={name: other.distance() for name, other in self.others.items()},
            snr_db=self.to_float.snr_db,
        )

    def _run_signatures(self, batches: Iterable[Any]) -> None:
        prepared, wanted = (
            self.prepared,
            [n for s in self.stored.signatures.values() for n in s.inputs],
        )
        for arguments in each_batch(prepared, batches, wanted):
            arguments = for_the_file(prepared, arguments)
            with warnings.catch_warnings(action="ignore", category=QatWarning):
                calls = list(signature_calls(prepared, self.stored, arguments))
            for selection, feeder, pieces, expected, real, scales in calls:
                self.main.runtime.select(*selection)
                actual = feeder.run(self.main.runtime, pieces, list(expected.values()))
                self.difference.add(list(expected.values()), actual, scales)
                self.to_float.add(real, dict(zip(expected, actual, strict=True)))
                for other in self.others.values():
                    other.select(*selection)
                    other.compare(feeder, pieces, actual, scales, is_repeat=False)
                if self.difference.mismatches and self.first_layer is None:
                    self.first_layer = f"the signature {selection[0]!r}"

    def _run_whole(self, batches: Iterable[Any]) -> None:
        prepared, lowered = self.prepared, None
        calls = each_batch(prepared, batches, self.file.inputs)
        for arguments, axes in with_batch_axes(prepared, calls, self.feeder):
            lowered = lowered or lower_like(
                self.feeder, prepared, arguments, axes, self.stored.metadata
            )
            _require_usable(prepared, lowered, arguments, bool(self.feeder.stream))
            with warnings.catch_warnings(action="ignore", category=QatWarning):
                self._add_batch(lowered, arguments, axes)

    def _add_batch(self, lowered: Lowered, arguments: Arguments, axes: dict[str, int]) -> None:
        prepared = self.prepared
        arguments = in_whole_calls(prepared, lowered, self.feeder, arguments)
        arguments, in_float = self._continued(lowered, arguments)
        inputs = file_inputs(prepared, lowered, arguments)
        results = evaluated_as_file(prepared, lowered, arguments)
        real = float_results(prepared, in_float)
        carried = self._carried(lowered).items()
        self._states = {s: results[r] for s, r in carried}, {s: real[r] for s, r in carried}
        outputs = self._add_call(lowered, inputs, axes, results)
        self.to_float.add(
            self.feeder.reached([*inputs.values()], file_outputs(lowered, real)), outputs
        )
        if pairs := fed_back_pairs(lowered, self.file):
            states = {pair.argument: results[pair.result] for pair in pairs}
            arguments = prepared.root.map(states.get, arguments, unpack=True)
            inputs.update({pair.argument: pair.as_input(outputs[pair.result]) for pair in pairs})
            self._add_call(lowered, inputs, axes, evaluated(prepared, arguments), is_repeat=True)

    def _carried(self, lowered: Lowered) -> dict[str, str]:
        """The states that batches do not hold, with their results. A stream has none."""
        return {
            name: result
            for name, (_, result) in lowered.own_states.items()
            if self._variables or (name in lowered.plan.kept and not self.feeder.stream)
        }

    def _continued(self, lowered: Lowered, arguments: Arguments) -> tuple[Arguments, Arguments]:
        """With the states that the batch before has left, in `eval()` and in float.

        A batch of another size starts again from zeros.
        """
        root, variables = self.prepared.root, self._variables
        if not (names := self._carried(lowered)):
            return arguments, arguments
        zeros = {
            n: torch.zeros_like(x) for n, x in root.plain_tensors(arguments).items() if n in names
        }
        is_long = variables is not None and variables.is_due_to_restart
        if is_long or any(
            self._states[0].get(n, x[None]).shape != x.shape for n, x in zeros.items()
        ):
            self._states = zeros, zeros
            if variables:
                variables.earlier.clear()
        exact, real = (root.map(states.get, arguments) for states in self._states)
        return exact, real

    def _add_call(
        self,
        lowered: Lowered,
        inputs: dict[str, Tensor],
        axes: dict[str, int],
        results: dict[str, Tensor],
        is_repeat: bool = False,
    ) -> dict[str, Tensor]:
        """Returns the file's outputs."""
        feeder, values, scales = self.feeder, list(inputs.values()), output_scales(self.file)
        stated = [
            file_order(x.dim(), self.moved_ranks).index(axes[name]) if name in axes else None
            for name, x in inputs.items()
        ]
        pieces = feeder.split(values, feeder.with_folded_axes(values, stated))
        expected = feeder.reached(values, file_outputs(lowered, results))
        actual = feeder.run(self.main.runtime, pieces, list(expected.values()))
        before = self.difference.mismatches
        self.difference.add(list(expected.values()), actual, scales, is_repeat)
        for other in self.others.values():
            other.compare(feeder, pieces, actual, scales, is_repeat)
        if self.difference.mismatches > before and self.first_layer is None:
            target, python, _ = self.main
            self.first_layer = first_difference(
                target, self.stored.content, lowered.graph, self.file, feeder, pieces, python
            )
        if self._variables:
            self._variables.earlier.append(pieces)
        return dict(zip(expected, actual, strict=True))


def _require_usable(
    prepared: Prepared, lowered: Lowered, arguments: Arguments, is_stream: bool
) -> None:
    given = prepared.root.plain_tensors(arguments)
    data = lowered.plan.modules[""].arguments  # and not masks, which may hold minus infinity
    if not all(given[name].isfinite().all() for name in data if name in lowered.graph.inputs):
        raise QatError("a batch holds NaN or infinity, which an integer file cannot take")
    states = [node.name for node in lowered.plan.nodes if node.state == "given"]
    if is_stream and any(given[name].any() for name in (*states, *lowered.states) if name in given):
        raise QatError(
            "a streaming file is verified from zero states. Leave them out of the batch, or pass "
            "zeros."
        )
