"""A summary's data, and its table in text or HTML."""

from __future__ import annotations

import html
import math
from dataclasses import dataclass
from typing import Any

_WIDTH, _LEAST_NAME_WIDTH = 100, 12
_HEADERS = "layer op type weights range clipped levels SNR/dB bytes ops".split()  # noqa: SIM905
_WORDS = "layer", "op", "type", "weights"  # aligned to the left


@dataclass(frozen=True)
class LayerSummary:
    """One input, one layer, or one tensor inside a recurrent layer.

    `clipped`, `levels` and `snr_db` are None unless `summary` was given batches.

    Attributes:
        name: Its name, from its module's path.
        op: What it computes.
        runs_in_float: Whether it is left in float.
        dtype: The type of its output.
        weight_dtype: The type of its weights, or None.
        scale: Its output's scale, or None if that is not quantized.
        zero_point: Its output's zero point, or None.
        low: The lower end of its output's range, or None.
        high: The upper end, or None.
        clipped: The share of the float model's values outside the range.
        levels: How many different integers occur.
        snr_db: The signal-to-noise ratio of `eval()` against the float model.
        bytes: The size of its constants.
        operations: Its arithmetic for one example, with a multiply-accumulate counted as one.
    """

    name: str
    op: str
    runs_in_float: bool
    dtype: str
    weight_dtype: str | None
    scale: float | None
    zero_point: int | None
    low: float | None
    high: float | None
    clipped: float | None
    levels: int | None
    snr_db: float | None
    bytes: int
    operations: int


@dataclass(frozen=True)
class Summary:
    """What `summary` found. It shows as a table, in a terminal or a notebook.

    Attributes:
        layers: A `LayerSummary` for each row.
        bytes: The sum over the layers.
        operations: The sum over the layers.
        to_dict: A method that returns all this as plain data, for JSON.
    """

    layers: tuple[LayerSummary, ...]

    @property
    def bytes(self) -> int:
        return sum(layer.bytes for layer in self.layers)

    @property
    def operations(self) -> int:
        return sum(layer.operations for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        """Plain data. JSON has no infinity, so the `snr_db` of a layer with no error is None."""
        layers = [
            {k: None if v in (math.inf, -math.inf) else v for k, v in vars(layer).items()}
            for layer in self.layers
        ]
        return {"layers": layers, "bytes": self.bytes, "operations": self.operations}

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def cells(summary: Summary) -> list[dict[str, str]]:
    """A row for each layer and one of totals, without the columns that are empty."""
    totals = ["total", *[""] * 7, abbreviated(summary.bytes), abbreviated(summary.operations)]
    rows = [dict(zip(_HEADERS, r, strict=True)) for r in (*map(_cells, summary.layers), totals)]
    filled = [header for header in _HEADERS if any(row[header] for row in rows)]
    return [{header: row[header] for header in filled} for row in rows]


def _cells(layer: LayerSummary) -> list[str]:
    is_converted = layer.runs_in_float and layer.scale is not None
    return [
        "".join(letter if letter.isprintable() else "?" for letter in layer.name),
        layer.op.replace("+batch_norm", "+bn"),
        f"float>{layer.dtype}" if is_converted else layer.dtype,
        layer.weight_dtype or "",
        "" if layer.low is None else f"{layer.low:.3g}..{layer.high:.3g}",
        "" if layer.clipped is None or layer.scale is None else percentage(layer.clipped),
        "" if layer.levels is None else str(layer.levels),
        "" if layer.snr_db is None else f"{layer.snr_db:.1f}",
        abbreviated(layer.bytes) if layer.bytes else "",
        abbreviated(layer.operations) if layer.operations else "",
    ]


def percentage(share: float) -> str:
    return "0" if not share else "<0.01%" if share < 1e-4 else f"{share:.2%}"


def abbreviated(count: float) -> str:
    for prefix in "", "k", "M", "G":
        if count < 999.5:
            return f"{count:.3g}{prefix}"
        count /= 1000
    return f"{count:.0f}T"


def as_text(summary: Summary) -> str:
    rows = cells(summary)
    rows.insert(0, {header: header for header in rows[0]})
    widths = {header: max(len(row[header]) for row in rows) for header in rows[0]}
    longest = widths.pop("layer")
    room = min(longest, max(_WIDTH - sum(w + 2 for w in widths.values()), _LEAST_NAME_WIDTH))
    lines = []
    for row in rows:
        name = row["layer"]
        if len(name) > room:  # on a line of its own, since a rule needs all of it
            lines.append(name)
            name = ""
        rest = (row[h].ljust(w) if h in _WORDS else row[h].rjust(w) for h, w in widths.items())
        lines.append("  ".join([name.ljust(room), *rest]).rstrip())
    rule = "-" * len(lines[0])
    return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1]])


def as_html(summary: Summary) -> str:
    def line(row: dict[str, str], tag: str) -> str:
        sides = {header: "left" if header in _WORDS else "right" for header in row}
        parts = (f'<{tag} style="text-align:{sides[h]}">{html.escape(row[h])}</{tag}>' for h in row)
        return f"<tr>{''.join(parts)}</tr>"

    *rows, totals = cells(summary)
    return (
        f"<table><thead>{line({header: header for header in totals}, 'th')}</thead>"
        f"<tbody>{''.join(line(row, 'td') for row in rows)}</tbody>"
        f"<tfoot>{line(totals, 'th')}</tfoot></table>"
    )
