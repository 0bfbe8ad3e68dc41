"""`export`: a prepared model to a `.tflite` file."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from qat.batches import fit_example, for_the_file, last_seen, resized
from qat.deploy.baked_values import (
    notes_on_arguments,
    notes_on_kept_states,
    notes_on_labels,
    refuse_carried_state,
)
from qat.deploy.describing import Description, ignored_normalization, make_metadata
from qat.deploy.export_report import ExportReport, make_report, with_internal_states
from qat.deploy.feeding import Stream
from qat.deploy.lowering import USUAL_ENDS, Timeline, as_the_model_takes, lower, require_data
from qat.deploy.optional_states import derive_ranges
from qat.deploy.own_states import ONE_CALL_OF_FORWARD
from qat.deploy.self_check import NOT_CHECKED, check_file
from qat.deploy.signatures import batch_size, describe_signatures, wanted_signatures
from qat.deploy.streaming import at_least_one_call, find_timeline
from qat.deploy.untraced import check_constants, check_hooks
from qat.errors import ForwardError, QatError, QatWarning
from qat.execute.lowered import Ends, Lowered, file_order
from qat.files import write_atomically
from qat.intercept.borders import replay_of
from qat.intercept.forward import Arguments
from qat.model.install import prepared_state
from qat.model.prepared import Prepared
from qat.model.sharded import with_whole_weights
from qat.targets import RUNTIMES, TARGETS, needs
from qat.tflite import graph
from qat.tflite.agreement.report import EXACT, exactness
from qat.tflite.c_array import is_source, to_source
from qat.tflite.resizable import make_resizable
from qat.tflite.size_guards import guard_sizes
from qat.tflite.stripping import Stripping
from qat.tflite.target import Target
from qat.tflite.variables import with_variables

_NO_DESCRIPTION = Description()


@with_whole_weights
def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    io: str = "int",
    channels_last: bool = False,
    streaming: bool = False,
    dynamic_batch: bool = False,
    check: bool = True,
    outputs: Sequence[str | int] | Mapping[str | int, str] | None = None,
    signatures: Sequence[str] | Mapping[str, str] | None = None,
    labels: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    normalization: Any = None,
    min_runtime_version: str | None = None,
    time_axis: int | Mapping[str, int] | None = None,
    frames_per_call: int | None = None,
    internal_states: bool = False,
    strip: bool = False,
) -> ExportReport:
    """Write the file that computes what `model.eval()` does.

    Inputs and outputs keep PyTorch's order and shapes. docs/inputs.md has more on their types, and
    on `outputs`, `signatures`, `labels` and `normalization`.

    Args:
        model: A prepared model that has been trained or calibrated, or has loaded such a
            checkpoint.
        path: Where to write, which is done atomically. One that ends in `.h` or `.cc` gets a C
            array, with its op resolver for TensorFlow Lite Micro.
        example_inputs: Arguments that give the file's shapes and flags. The default is those last
            seen, at batch 1.
        io: The type of the file's inputs and outputs: "int" (as the layers are), "uint8" or
            "float".
        channels_last: Whether feature maps go in and out with their channels on the last axis.
        streaming: Whether the file takes a sequence a frame at a time, or as many as its strides
            need. Its states are then its last inputs and outputs. See docs/streaming.md.
        dynamic_batch: Whether LiteRT may resize the batch.
        check: Whether to compare the float model, `eval()` and the target's runtime on a few rows
            of the latest training or calibration calls. See docs/checks.md.
        outputs: The results to keep, by name or by position, or a dict that gives each a new name.
        signatures: Submodules or methods that `forward` calls, or a dict that maps a name to each.
            The file has a signature for each, and they chain exactly.
        labels: The names of the classes, for TFLite metadata, or a dict of them by output.
        normalization: `(mean, std)` for TFLite metadata, or a dict of them by input.
        min_runtime_version: A release such as "2.14". The file gives the same integers with the ops
            that it has. See docs/deployment.md#older-releases.
        time_axis: With `streaming`, the first input's time axis, or a dict of them by input, for a
            model that leaves it in doubt.
        frames_per_call: With `streaming`, how many frames a call takes, if more than the fewest.
        internal_states: Whether the states stay inside the file, as resource variables. See
            docs/streaming.md#states-inside-the-file.
        strip: Whether to leave out what the target's kernels do not read: the names of inner
            tensors, and the scales of biases.

    Returns:
        An `ExportReport`, which is worth printing.

    Raises:
        QatError: The model has seen no data, an option does not suit it, the path cannot be
            written, or the file differs from `eval()`. An earlier file at the path then stays.

    Warns:
        QatWarning: A layer loses the signal, a state cannot be fed back, or one of the target's
            runtimes would not be exact.

    Example:
        >>> model = qat.prepare(nn.Linear(8, 2))
        >>> qat.calibrate(model, [torch.randn(16, 8)])
        >>> written = qat.export(model, "model.tflite")
        >>> written.inputs[0].dtype, written.inputs[0].shape, written.mismatches
        ('int8', (1, 8), 0)
    """
    prepared = prepared_state(model)
    if io not in ("int", "uint8", "float"):
        raise QatError(f"io={io!r} is not supported. Use 'int', 'uint8' or 'float'.")
    states = "internal" if internal_states else "last" if streaming else None
    ends = Ends(io, channels_last, _wanted_outputs(outputs), min_runtime_version, states)
    if internal_states and (dynamic_batch or signatures is not None):
        raise QatError("internal_states is for a file with one signature and a fixed batch size")
    if not isinstance(path, (str, os.PathLike)):
        raise QatError(f"the second argument is the file's path, not {type(path).__name__}")
    if is_source(path) and not prepared.target.embedded_runtime:
        embedded = next(target for target in TARGETS.values() if target.is_embedded)
        names = [f"Config(target={n!r})" for n, each in TARGETS.items() if each.embedded_runtime]
        raise QatError(
            f"a C array is for {embedded.title}, where a file made for target "
            f"{prepared.target.name!r} rounds differently or crashes. Prepare the model with "
            f"{' or '.join(names)}, or export a .tflite file."
        )
    if not streaming and (time_axis is not None or frames_per_call is not None):
        raise QatError("time_axis and frames_per_call are for a file with streaming=True")
    description, parts = Description(labels, normalization), None
    if signatures is not None:
        parts = wanted_signatures(prepared, signatures, streaming)
        _check_signatures(prepared, parts, ends, description, is_source(path))
    require_data(prepared)
    if example_inputs is None:
        example = last_seen(prepared)
    else:
        example = fit_example(prepared, example_inputs)

    def build(arguments: Arguments) -> tuple[Lowered, bytes]:
        options = timeline, ends, dynamic_batch, parts, description, strip
        return build_file(prepared, arguments, *options)

    try:
        example = for_the_file(prepared, example)
        as_traced = as_the_model_takes(prepared, example)
        with prepared.as_in_a_file(), prepared.attributing_errors(as_traced):
            traced = prepared.trace(as_traced)
        if traced.changes_state or traced.kept or traced.holders:
            refuse_carried_state(prepared, as_traced)
        own_notes = derive_ranges(prepared, as_traced)
        timeline = (
            find_timeline(prepared, example, time_axis, frames_per_call, ends)
            if streaming
            else None
        )
        lowered, content = build(example)
    except ForwardError as error:
        if example_inputs is not None:
            raise QatError(f"forward fails on example_inputs: {error}") from error
        raise QatError(f"forward fails at batch 1 ({error}). Pass example_inputs.") from error
    check_constants(prepared, example, traced, lambda other: build(other)[1] == content)
    check_hooks(prepared, example)
    report = make_report(os.fspath(path), content, prepared, lowered, example)
    report = with_internal_states(report, lowered) if internal_states else report
    trial = at_least_one_call(prepared, example, timeline)
    checked = check_file(prepared, content, lowered, trial) if check else NOT_CHECKED
    ignored = ignored_normalization(lowered.graph, description)
    checked = checked._replace(warnings=(*checked.warnings, *ignored))
    for message in checked.warnings:
        warnings.warn(message, QatWarning, stacklevel=3)
    own_notes += replay.border.notes if (replay := replay_of(example)) else ()
    own_notes += [ONE_CALL_OF_FORWARD] if timeline and not timeline.arguments else []
    own_notes += notes_on_kept_states(prepared, lowered)
    own_notes += notes_on_labels(prepared, example_inputs, example)
    own_notes += notes_on_arguments(prepared, example, traced, lowered)
    report = replace(report, notes=(*report.notes, *own_notes))
    if is_source(path):
        lines = [*(f"input {t}" for t in report.inputs), *(f"output {t}" for t in report.outputs)]
        arena = report.device_arena_bytes
        content = to_source(
            path, content, report.ops, arena, [*lines, *report.notes], len(report.variables)
        )
    write_atomically(path, content)
    notes = *report.notes, *checked.warnings, *checked.notes
    return replace(report, notes=notes, mismatches=checked.mismatches, snr_db=checked.snr_db)


def _wanted_outputs(outputs: Any) -> dict[str, str] | None:
    if outputs is None:
        return None
    keys = list(outputs) if isinstance(outputs, (list, tuple, Mapping)) else [outputs]
    names = list(outputs.values()) if isinstance(outputs, Mapping) else []
    are_keys = keys and all(type(key) in (str, int) for key in keys)
    if not (are_keys and all(name and isinstance(name, str) for name in names)):
        raise QatError(
            f"outputs must list names or positions, or map them to new names, not {outputs!r}"
        )
    return dict(zip(map(str, keys), names or [""] * len(keys), strict=True))


def _check_signatures(
    prepared: Prepared, parts: dict[str, str], ends: Ends, description: Description, is_c: bool
) -> None:
    if is_c or prepared.target.is_embedded:
        raise QatError("TensorFlow Lite Micro has no signatures. Export the whole model.")
    if description.is_given:
        raise QatError("labels and normalization are for a file without signatures=")
    if ends.outputs is not None and all(parts.values()):
        raise QatError(
            "outputs= chooses among the whole model's, and no signature is '', the whole"
        )


def build_file(
    prepared: Prepared,
    arguments: Arguments,
    timeline: Timeline | None = None,
    ends: Ends = USUAL_ENDS,
    dynamic_batch: bool = False,
    parts: Mapping[str, str] | None = None,
    description: Description = _NO_DESCRIPTION,
    strip: bool = False,
) -> tuple[Lowered, bytes]:
    """With a `timeline`, the file streams. With `parts`, it has a signature for each."""
    from qat.tflite.writer import serialize  # here, because training needs no LiteRT

    def graph_of(part: str) -> Lowered:
        own = ends._replace(outputs=None if part else ends.outputs, rolls_loops=not dynamic_batch)
        options = own, timeline, part
        if not dynamic_batch:
            return _with_guards(prepared, lower(prepared, arguments, *options))
        axes = prepared.batch_axes(arguments)
        two, three = (
            lower(prepared, resized(prepared, arguments, axes, n), *options) for n in (2, 3)
        )
        make_resizable(two.graph, three.graph, batch_size(prepared, arguments))
        return two

    lowered = lower(prepared, arguments, ends) if parts else graph_of("")
    metadata: dict[str, Any] = {
        "target": prepared.config.target,
        "channels_last_ranks": lowered.moved_ranks,
    }
    if ends.io != "int":
        metadata["io"] = ends.io
    if ends.outputs is not None:
        metadata["outputs"] = list(ends.outputs.items())
    if ends.min_runtime_version:
        metadata["written_for"] = ends.min_runtime_version
    if ends.states == "internal" or (ends.states and timeline and timeline.has_own_states):
        metadata["states"] = ends.states
    variables = lowered.states if ends.states == "internal" else {}
    if ends.states == "internal":
        if not (variables and lowered.results):
            raise QatError(
                "internal_states needs a file with states and with some other output. Pass "
                "streaming=True, or an example with the states that forward takes."
            )
        metadata["variables"] = len(variables)
    if timeline and timeline.arguments:
        metadata["stream"] = _stream(lowered, timeline)._asdict()
    lowered.signatures = {key: graph_of(part) for key, part in (parts or {}).items()}
    written = [each.graph for each in lowered.signatures.values()] or [lowered.graph]
    metadata["min_runtime_version"] = needs(written)[0].release.version
    stripping = _stripping(prepared.target, lowered.graph) if strip else None
    if parts:
        metadata["signatures"] = describe_signatures(parts, lowered)
        metadata["batch"] = batch_size(prepared, arguments)
        graphs = {key: replace(each.graph, name=key) for key, each in lowered.signatures.items()}
        return lowered, serialize(graphs, metadata, stripping=stripping)
    for_tools = None
    if description.is_given:
        shown = with_variables(lowered.graph, variables) if variables else lowered.graph
        for_tools = make_metadata(shown, description)
    return lowered, serialize(lowered.graph, metadata, for_tools, variables, stripping)


def _stripping(target: Target, file: graph.Graph) -> Stripping:
    """XNNPACK declines a layer whose int32 bias has no scales. It takes none with an int64 one."""
    delegating = (each for each in RUNTIMES if each.interpreter.options.get("resolver") == "AUTO")
    may_delegate = not target.is_embedded or EXACT in exactness(file, delegating).values()
    return Stripping(("int64",) if may_delegate else ("int32", "int64"))


def _with_guards(prepared: Prepared, lowered: Lowered) -> Lowered:
    if not (prepared.target.is_embedded or lowered.states):  # neither is ever resized
        guard_sizes(lowered.graph, lowered.fitted_nodes(), lowered.fixed_inputs)
    return lowered


def _stream(lowered: Lowered, timeline: Timeline) -> Stream:
    def stored(axis: int | None, tensor: graph.Tensor) -> int | None:
        return (
            None if axis is None else file_order(len(tensor.shape), lowered.moved_ranks).index(axis)
        )

    inputs, outputs = lowered.graph.inputs, lowered.graph.outputs
    return Stream(
        [
            stored(timeline.arguments.get(n), t)
            for n, t in inputs.items()
            if n not in lowered.states
        ],
        [
            lowered.time_axes.get(name, stored(timeline.results.get(own), outputs[name]))
            for name, own in lowered.results.items()
        ],
        len(lowered.states),
        lowered.frames,
        [lowered.delays.get(name, 0) for name in lowered.results],
    )
