"""`log`: one batch's measurements to TensorBoard."""

import math
import operator
import warnings
from typing import Any

import numpy as np
from torch import nn

from qat.batches import each_batch
from qat.checks.isolation import isolated
from qat.deploy.lowering import require_data
from qat.diagnosis.measuring import Measurement
from qat.diagnosis.statistics import BINS, MARGIN, Statistics, real_range
from qat.errors import QatError, QatWarning
from qat.model.install import prepared_state
from qat.model.sharded import with_whole_weights

PREFIX = "qat_"  # of each tag, which goes on with "<quantity>/<layer>"


@with_whole_weights
def log(model: nn.Module, writer: Any, step: int, batch: Any) -> None:
    """Write each layer's range, clipping, error and histogram to TensorBoard.

    Ranges, statistics, gradients, the model's mode and the random state do not change.

    Args:
        model: A prepared model.
        writer: A `SummaryWriter`.
        step: The training step to log under.
        batch: One batch to measure on.

    Raises:
        QatError: An argument is of the wrong type, or `forward` fails on the batch.

    Warns:
        QatWarning: The model has seen no data yet, so nothing is logged.

    Example:
        >>> from torch.utils.tensorboard import SummaryWriter
        >>> model, batch = qat.prepare(nn.Linear(8, 2)), torch.randn(16, 8)
        >>> qat.calibrate(model, [batch])
        >>> with SummaryWriter("logs") as writer:
        ...     qat.log(model, writer, 0, batch)
    """
    prepared = prepared_state(model)
    if not all(hasattr(writer, name) for name in ("add_scalar", "add_histogram_raw", "add_image")):
        raise QatError(f"writer must be a TensorBoard SummaryWriter, not {type(writer).__name__}")
    try:
        step = operator.index(step)
    except TypeError:
        raise QatError(f"step must be an integer, not {type(step).__name__}") from None
    try:
        require_data(prepared)
    except QatError:  # a loop may well log before its first step
        warnings.warn("nothing is logged until the model has seen data", QatWarning, stacklevel=3)
        return
    measurement = Measurement(prepared)
    with isolated(prepared):
        measurement.add(next(each_batch(prepared, [batch])))

    for name, layer in measurement.layers.items():
        scalars = {"snr_db": layer.snr_db}
        if layer.quantization:
            low, high = real_range(layer.quantization)
            scalars.update(low=low, high=high, clipped=layer.clipped, levels=layer.levels)
            writer.add_histogram_raw(f"{PREFIX}values/{name}", *_buckets(layer), step)
            picture = _picture(layer, low, high)
            writer.add_image(f"{PREFIX}range/{name}", picture, step, dataformats="HWC")
        for quantity, value in scalars.items():
            if value is not None and math.isfinite(value):
                writer.add_scalar(f"{PREFIX}{quantity}/{name}", value, step)
    writer.flush()  # for `report`, which reads the files


def _buckets(layer: Statistics) -> tuple[Any, ...]:
    first, last = layer.counts.nonzero()[0][[0, -1]]
    limits = [*layer.edges[first + 1 : last + 1].tolist(), layer.greatest]
    counts = layer.counts[first : last + 1].tolist()
    return layer.least, layer.greatest, sum(counts), layer.total, layer.signal, limits, counts


def _picture(layer: Statistics, low: float, high: float) -> np.ndarray:
    """TensorBoard cannot mark a range on a histogram of its own, so this one is an image."""
    from PIL import Image, ImageDraw  # here, because training needs none of it

    bar, floor = 4, 120
    image = Image.new("RGB", (bar * len(layer.counts), floor + 18), "white")
    draw = ImageDraw.Draw(image)
    for index, height in enumerate(layer.heights):
        if height:
            box = bar * index, floor - height * (floor - 4), bar * index + bar - 1, floor
            draw.rectangle(box, "#4878b0" if MARGIN <= index < MARGIN + BINS else "#d1432f")
    for x, end in (bar * MARGIN, low), (bar * (MARGIN + BINS), high):
        draw.line((x, 0, x, floor + 3), "black")
        draw.text((x - draw.textlength(f"{end:.3g}") / 2, floor + 4), f"{end:.3g}", "black")
    return np.array(image)
