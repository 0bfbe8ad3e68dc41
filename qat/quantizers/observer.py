"""The observer of a model: the ranges of all its activations, in one table on its device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor

from qat.errors import QatError
from qat.kernels.fake_quant import is_eager
from qat.kernels.fast_paths import gpu, on_gpu
from qat.numerics.scales import QScheme, QuantParams
from qat.quantizers.learned_scales import LearnedScales, learned_factor
from qat.quantizers.ties import Tie, suits, union_if_alike
from qat.quantizers.weights import WeightQuantizer
from qat.quantizers.windows import CONSTANTS, advance
from qat.quantizers.windows import union as union
from qat.registries import register_once


class Summary(NamedTuple):
    """What `Observer.summarize` has kept of a tensor of `numel` elements."""

    values: Tensor
    numel: int


class Activation(Protocol):
    """A tensor whose qparams are fixed, or cover the union of some ranges. Else it is float."""

    @property
    def fixed(self) -> QuantParams | None: ...
    @property
    def qscheme(self) -> QScheme: ...
    @property
    def ranges(self) -> tuple[str, ...]: ...
    @property
    def tie(self) -> Tie | None: ...
    @property
    def headroom(self) -> float: ...


class Observer:
    """Holds a row of (min, max, batches seen) for each range, and says how a batch moves it.

    One object serves a whole model, so that all ranges move in a few kernels. Its table is not a
    buffer, so `model.half()` cannot round it. Ranges move as `windows.py` says, unless a subclass
    defines `blend`. It may also define `summarize` and `estimate`, or choose another
    `weight_quantizer`.
    """

    weight_quantizer: ClassVar[type[WeightQuantizer]] = WeightQuantizer
    # Whether an int8 range comes from `summarize` and `estimate`, and not from the extremes.
    reads_values: ClassVar[bool] = False
    learns_scales: ClassVar[bool] = False

    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self.table = torch.zeros(0, 3, dtype=torch.float32, device="cpu")
        self.windows = torch.zeros_like(self.table)
        self.has_data = False  # whether any row may be known, without asking the device
        self.is_frozen = False
        self.learned: LearnedScales | None = None

    def blend(self, old: Tensor, batch: Tensor, count: Tensor) -> Tensor:
        """New rows of (min, max), for ranges that have seen `count` batches before this one."""
        raise NotImplementedError

    def summarize(self, x: Tensor, bounds: tuple[float, float]) -> Tensor:
        """All that `estimate` needs to know of `x` once it is clamped to `bounds`."""
        raise NotImplementedError

    def estimate(self, summaries: Sequence[Summary]) -> Tensor:
        """The [1, 2] range for one batch in training, or for all batches in calibration."""
        raise NotImplementedError

    def as_rows(self, ranges: Mapping[str, Tensor]) -> Tensor:
        """A row of (min, max) for each of the table's, with NaN for those that are absent."""
        absent = self.table.new_full((1, 2), torch.nan)
        rows = [ranges[name].to(absent.device) if name in ranges else absent for name in self.rows]
        return torch.cat([absent[:0], *rows])

    def update(self, seen: Mapping[str, Tensor] | Tensor, cover: Tensor | None = None) -> None:
        """Take in one batch's ranges, by name or as rows, widened to the rows of `cover`.

        A frozen range takes only its first batch, and none takes NaN.
        """
        batch = seen if isinstance(seen, Tensor) else self.as_rows(seen).float()
        if cover is not None:
            batch = torch.stack([batch[:, 0].fmin(cover[:, 0]), batch[:, 1].fmax(cover[:, 1])], 1)
        self.has_data = True
        has_windows = type(self).blend is Observer.blend
        if has_windows and has_kernels(self.table):
            return gpu().advance_ranges(self.table, self.windows, batch, self.is_frozen, CONSTANTS)
        old, count = self.table[:, :2], self.table[:, 2:]
        usable = batch.isfinite().all(dim=1, keepdim=True)
        if self.is_frozen:
            usable = usable & (count == 0)
        if has_windows:
            new, windows = advance(self.table, self.windows, batch)
            self.windows.copy_(windows.where(usable, self.windows))
        else:
            new = torch.cat([self.blend(old, batch, count), count + 1], dim=1)
        self.table.copy_(new.where(usable, self.table))

    def freeze(self, is_frozen: bool) -> None:
        self.is_frozen = is_frozen
        if self.learned:
            self.learned.freeze(is_frozen)

    def calculate_qparams(self, activations: Sequence[Activation]) -> list[Tensor | None]:
        """The qparams row of each activation, or None for one that stays float."""
        position: dict[tuple[str, ...], int] = {(name,): row for name, row in self.rows.items()}
        parts = [self.table]
        for activation in activations:
            if activation.ranges and activation.ranges not in position:
                position[activation.ranges] = len(position)
                members = torch.stack([self.table[self.rows[name]] for name in activation.ranges])
                parts.append(torch.cat([members[:, :1].amin(0), members[:, 1:].amax(0)])[None])
        table, learned = torch.cat(parts), None
        widened = {a.ranges: a.headroom for a in activations if a.ranges and a.headroom != 1}
        for ranges, factor in widened.items():
            table[position[ranges], :2] *= factor
        if self.learned is not None:  # a group has the learned scale of its first member
            values, zero = self.learned.as_dict(), table.new_zeros(())
            learned = torch.stack([values.get(names[0], zero).to(zero) for names in position])
        for groups in {a.tie.groups: None for a in activations if a.tie and not a.tie.fixed}:
            _join_if_alike(table, learned, [position[group] for group in groups])
        by_qscheme = {
            qscheme: torch.ops.qat.calculate_qparams(table, qscheme, learned).unbind()
            for qscheme in {activation.qscheme.name: None for activation in activations}
        }
        found: list[Tensor | None] = []
        for activation in activations:
            if activation.fixed is not None:
                found.append(_row_of(activation.fixed, table))
            elif activation.ranges:
                row = position[activation.ranges]
                own = by_qscheme[activation.qscheme.name][row]
                if activation.tie and (fixed := activation.tie.fixed):
                    own = _row_of(fixed, table).where(suits(table[row], fixed), own)
                found.append(own)
            else:
                found.append(None)
        return found

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            self.rows.setdefault(name, len(self.rows))
        if missing := len(self.rows) - len(self.table):
            with torch.inference_mode(False):
                self.table = torch.cat([self.table, self.table.new_zeros(missing, 3)])
                self.windows = torch.cat([self.windows, self.table.new_zeros(missing, 3)])

    def remove(self, names: Iterable[str]) -> None:
        if not (removed := self.rows.keys() & set(names)):
            return
        kept = {name: row for name, row in self.rows.items() if name not in removed}
        with torch.inference_mode(False):
            self.table = self.table[list(kept.values())]
            self.windows = self.windows[list(kept.values())]
        self.rows = {name: row for row, name in enumerate(kept)}

    def move_to(self, device: torch.device) -> None:
        if self.table.device != device:
            with torch.inference_mode(False):
                self.table, self.windows = self.table.to(device), self.windows.to(device)

    def as_dict(self) -> dict[str, Tensor]:
        """Views of the rows."""
        return {name: self.table[self.rows[name]] for name in sorted(self.rows)}

    def load(self, rows: Mapping[str, Tensor]) -> None:
        """Set these ranges, and start all others again. One that changes loses its window."""
        copies = {name: row.detach().clone() for name, row in rows.items()}  # they may be our views
        self.add(copies)
        before = self.table.clone()
        self.table.zero_()
        for name, row in copies.items():
            self.table[self.rows[name]] = row
        self.windows.masked_fill_((self.table != before).any(dim=1, keepdim=True), 0)
        self.has_data = any(row[2] > 0 for row in copies.values())

    def open_windows(self) -> dict[str, Tensor]:
        """Copies of the windows that training has opened. It waits for the device."""
        if self.windows.is_meta:
            return {}
        windows, due = self.windows.clone(), self.windows[:, 2].tolist()
        return {name: windows[row] for name, row in sorted(self.rows.items()) if due[row] > 0}

    def load_windows(self, windows: Mapping[str, Tensor]) -> None:
        self.windows.zero_()
        for name in windows.keys() & self.rows.keys():
            self.windows[self.rows[name]] = windows[name]

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Those of the ranges that have seen no data. It waits for the device."""
        counts = self.table[:, 2].tolist()
        return [name for name in names if not counts[self.rows[name]] > 0]

    def require_known(self, names: Iterable[str]) -> None:
        if unknown := self.unknown(names):
            raise QatError(
                f"the range {unknown[0]!r} has seen no data. Train or calibrate the model with "
                "arguments that take the same path through forward."
            )


OBSERVERS: dict[str, type[Observer]] = {}
ObserverClass = TypeVar("ObserverClass", bound=type[Observer])


def register_observer(name: str) -> Callable[[ObserverClass], ObserverClass]:
    """A class decorator that makes `name` a value of `Config.range_estimator`."""

    def register(observer: ObserverClass) -> ObserverClass:
        register_once(OBSERVERS, name, cast(type[Observer], observer))
        return observer

    return register


def has_kernels(table: Tensor) -> bool:
    return is_eager(table) and on_gpu(table) and table.numel() > 0


def _row_of(fixed: QuantParams, like: Tensor) -> Tensor:
    """Filled on the device, since a copy would wait for it."""
    return torch.stack([like.new_full((), x) for x in fixed.row])


def _join_if_alike(table: Tensor, learned: Tensor | None, rows: list[int]) -> None:
    joined, is_alike = union_if_alike(torch.stack([table[row] for row in rows]))
    for row in rows:
        table[row] = joined.where(is_alike, table[row])
    if learned is not None:
        mean = torch.stack([learned[row] for row in rows]).mean()
        for row in rows:
            learned[row] = mean.where(is_alike, learned[row])


def _calculate_qparams(table: Tensor, qscheme: str, learned: Tensor | None) -> Tensor:
    if learned is None and has_kernels(table):
        return gpu().calculate_qparams(table, qscheme)
    low, high, count = table.unbind(1)
    if learned is not None:
        factor = learned_factor(learned)
        low, high = low * factor, high * factor
    return QScheme[qscheme].qparams(low, high).where(count[:, None] > 0, 0)


# An op of its own, because `torch.compile` could otherwise change the last bit of a scale.
_library = torch.library.Library("qat", "FRAGMENT")
_library.define("calculate_qparams(Tensor table, str qscheme, Tensor? learned) -> Tensor")
_library.impl("calculate_qparams", _calculate_qparams, "CompositeExplicitAutograd")
torch.library.register_fake("qat::calculate_qparams", lambda table, *_: torch.empty_like(table))
