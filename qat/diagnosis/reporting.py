"""`report`: everything about a run on one HTML page."""

import math
import numbers
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from qat.diagnosis import plots, table
from qat.diagnosis.history import read_history
from qat.diagnosis.statistics import BINS, MARGIN, Statistics
from qat.diagnosis.summarizing import examine
from qat.errors import QatError
from qat.execute.lowered import Lowered
from qat.files import write_atomically
from qat.model.install import prepared_state
from qat.model.prepared import Prepared
from qat.model.sharded import with_whole_weights
from qat.tflite.c_array import is_source

if TYPE_CHECKING:
    from qat.tflite.reader import StoredModel

_SUSPECTS = 5


@with_whole_weights
def report(
    model: nn.Module,
    path: str | os.PathLike[str],
    batches: Iterable[Any],
    *,
    logs: str | os.PathLike[str] | None = None,
    exported: str | os.PathLike[str] | None = None,
    results: Mapping[str, float | str] | None = None,
) -> None:
    """Write one self-contained HTML page with the summary, its plots and the file's ops.

    The page also says which ops XNNPACK leaves to slower kernels, as the export report does.

    Args:
        model: A prepared model that has seen data.
        path: Where to write the page.
        batches: An iterable of batches to measure on.
        logs: The folder that `qat.log` wrote to, for plots over steps.
        exported: The `.tflite` file whose ops to list, if not those of a plain `export`.
        results: Numbers or text by name, to head the page.

    Raises:
        QatError: The model has seen no data, `forward` fails on a batch, or a path cannot be read
            or written.

    Example:
        >>> model, batches = qat.prepare(nn.Linear(8, 2)), [torch.randn(16, 8)]
        >>> qat.calibrate(model, batches)
        >>> qat.report(model, "report.html", batches, results={"epochs": 3})
    """
    import jinja2  # here, because it is slow to import

    from qat.tflite.reader import read  # here, because training needs no LiteRT

    prepared = prepared_state(model)
    given = {"path": path, "logs": logs, "exported": exported}
    for name, value in given.items():
        if not isinstance(value, (str, os.PathLike)) and (value is not None or name == "path"):
            raise QatError(f"{name} must be a path, not {type(value).__name__}")
    if batches is None:
        raise QatError("batches is None. The report measures the model on them.")
    if not isinstance(results, (Mapping, type(None))):
        raise QatError(f"results must be a dict of numbers or text, not {type(results).__name__}")
    headlines = {str(key): _headline(key, value) for key, value in (results or {}).items()}
    history = {} if logs is None else read_history(logs)
    stored = None if exported is None else read(exported)
    summary, measurement, lowered = examine(prepared, batches)

    if stored:
        ops = Counter(op.code for part in stored.subgraphs for op in part.operators)
    else:
        ops = Counter(node.operator.code for node in lowered.graph.walk())
    is_c_array = exported is not None and is_source(exported)
    measured = {x.name: measurement.layers[x.name] for x in summary.layers if x.clipped is not None}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(plots=plots, BINS=BINS, MARGIN=MARGIN, inf=math.inf)
    environment.filters.update(percentage=table.percentage, abbreviated=table.abbreviated)
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        title=type(prepared.model).__name__,
        config=prepared.config,
        headlines=headlines,
        summary=summary,
        rows=table.cells(summary),
        measured=measured,
        noisiest=_noisiest(measured)[:_SUSPECTS],
        clipping=sorted(
            (name for name in measured if measured[name].clipped),
            key=lambda name: -measured[name].clipped,
        )[:_SUSPECTS],
        numbers={layer.name: number for number, layer in enumerate(summary.layers, 1)},
        has_logs=logs is not None,
        history={x.name: history[x.name] for x in summary.layers if x.name in history},
        exported=exported and os.path.basename(exported),
        ops=ops,
        delegation=() if is_c_array else _delegation(stored, prepared, lowered),
    )
    write_atomically(path, page.encode(errors="replace"))


def _headline(key: Any, value: Any) -> str:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if isinstance(value, (str, bool)):
        return str(value)
    if not isinstance(value, numbers.Real):
        raise QatError(f"results[{key!r}] must be a number or text, not {type(value).__name__}")
    return f"{value:,}" if isinstance(value, numbers.Integral) else f"{float(value):.4g}"


def _delegation(
    stored: "StoredModel | None", prepared: Prepared, lowered: Lowered
) -> tuple[str, ...]:
    from qat.deploy.left_ops import describe_left_ops, unknown_share
    from qat.tflite.reader import parse
    from qat.tflite.writer import serialize

    if stored is None:
        if prepared.target.is_embedded:
            return ()
        try:
            stored = parse(serialize(lowered.graph, {"target": prepared.config.target}))
        except QatError as error:  # the page is for models that cannot be exported, too
            return (unknown_share(error),)
    return describe_left_ops(stored, prepared, lowered.plan)


def _noisiest(layers: Mapping[str, Statistics]) -> list[tuple[str, float, float]]:
    """Layers by the noise that they add to that of their worst input, with the two SNRs.

    A fall in decibels would not do: one from 90 to 45 matters less than one from 20 to 17.
    """
    snrs = {name: layer.snr_db for name, layer in layers.items() if layer.snr_db is not None}
    falls = [
        (name, min((snrs.get(s, math.inf) for s in layers[name].sources), default=math.inf), snr)
        for name, snr in snrs.items()
    ]
    falls = [(name, before, after) for name, before, after in falls if after < before - 0.05]
    return sorted(falls, key=lambda fall: 10 ** (-fall[1] / 10) - 10 ** (-fall[2] / 10))
