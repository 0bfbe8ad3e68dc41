"""PyTorch's recurrent modules, with the options that the runtime has beyond them."""

import math
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from qat.config import Config
from qat.errors import QatError
from qat.nn.modules import SelfPrepared
from qat.ops.recurrent.cell import Cell
from qat.ops.recurrent.spellings import FUNCTIONS, Variant


class _Redirect(TorchFunctionMode):
    """Lets PyTorch's `forward` check and arrange the arguments, and takes over at its one op."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self.variant = variant

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in FUNCTIONS:
            return FUNCTIONS[func](self.variant, *args)
        return func(*args, **(kwargs or {}))


class _Recurrent(SelfPrepared):
    hidden_size: int

    def _cell(self) -> Cell:
        raise NotImplementedError

    def _suffixes(self) -> list[str]:
        if not isinstance(self, nn.RNNBase):
            return [""]
        directions = ("", "_reverse")[: 1 + self.bidirectional]
        return [f"_l{level}{way}" for level in range(self.num_layers) for way in directions]

    def forward(self, input: Any, hx: Any = None) -> Any:
        cell = self._cell()
        if cell == Cell(cell.is_lstm):
            return super().forward(input, hx)
        more = {
            suffix[1:]: (
                getattr(self, f"weight_ch{suffix}", None),
                getattr(self, f"weight_ln{suffix}", None),
            )
            for suffix in self._suffixes()
        }
        with _Redirect(Variant(cell, more)):
            return super().forward(input, hx)

    def flatten_parameters(self) -> None:
        """Does nothing: only cuDNN needs it, and it does not know these variants."""

    def extra_repr(self) -> str:
        cell = self._cell()
        options = zip(cell._fields, cell, Cell(cell.is_lstm), strict=True)
        return super().extra_repr() + "".join(f", {k}={v}" for k, v, usual in options if v != usual)


class _Lstm(_Recurrent):
    def __init__(
        self,
        *args: Any,
        peepholes: bool = False,
        cifg: bool = False,
        layer_norm: bool = False,
        cell_clip: float | None = None,
        proj_clip: float | None = None,
        config: Config | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, config=config, **kwargs)
        for name, clip in ("cell_clip", cell_clip), ("proj_clip", proj_clip):
            if clip is not None and not 0 <= clip < math.inf:
                raise QatError(f"{name} must be a positive number, or None, not {clip!r}")
        if proj_clip and not getattr(self, "proj_size", 0):
            raise QatError("proj_clip needs a projection. Set proj_size too.")
        self.peepholes, self.cifg, self.layer_norm = peepholes, cifg, layer_norm
        self.cell_clip, self.proj_clip = cell_clip, proj_clip

        size = self.hidden_size
        for suffix in self._suffixes():
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh") if cifg else ():
                if (whole := getattr(self, name + suffix, None)) is not None:
                    setattr(self, name + suffix, nn.Parameter(whole.detach()[size:].clone()))
            like = getattr(self, f"weight_ih{suffix}")
            if peepholes:
                setattr(self, f"weight_ch{suffix}", nn.Parameter(like.new_zeros((3 - cifg) * size)))
            if layer_norm:
                setattr(self, f"weight_ln{suffix}", nn.Parameter(like.new_ones((4 - cifg) * size)))

    def _cell(self) -> Cell:
        return Cell(
            is_lstm=True,
            peepholes=bool(self.peepholes),
            cifg=bool(self.cifg),
            layer_norm=bool(self.layer_norm),
            cell_clip=float(self.cell_clip or 0),
            proj_clip=float(self.proj_clip or 0),
        )

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        for name, parameter in self.named_parameters():
            if name.startswith(("weight_ch", "weight_ln")):
                nn.init.constant_(parameter, name.startswith("weight_ln"))


class _Gru(_Recurrent):
    def __init__(
        self,
        *args: Any,
        reset_after: bool = True,
        recurrent_activation: str = "sigmoid",
        config: Config | None = None,
        **kwargs: Any,
    ) -> None:
        if recurrent_activation not in ("sigmoid", "hard_sigmoid"):
            raise QatError(
                f"recurrent_activation={recurrent_activation!r} is not supported. "
                "Use 'sigmoid' or 'hard_sigmoid'."
            )
        super().__init__(*args, config=config, **kwargs)
        self.reset_after, self.recurrent_activation = reset_after, recurrent_activation

    def _cell(self) -> Cell:
        hard = self.recurrent_activation == "hard_sigmoid"
        return Cell(is_lstm=False, reset_after=bool(self.reset_after), hard_sigmoid=hard)


class LSTM(_Lstm, nn.LSTM):
    """`torch.nn.LSTM` with quantized weights and an int16 cell, and with the runtime's variants.

    Args:
        *args, **kwargs: Those of `torch.nn.LSTM`.
        peepholes: Whether the input, forget and output gates see the cell, through `weight_ch_l*`.
        cifg: Whether the input gate is one minus the forget gate. It then has no rows in any
            weight.
        layer_norm: Whether each gate's sum is normalized, and scaled by `weight_ln_l*`, before the
            biases are added.
        cell_clip: A bound on the cell.
        proj_clip: A bound on the projected output. It needs `proj_size`.
        config: Its settings, as for `qat.prepare`.

    Returns:
        A call gives what PyTorch's does, rounded.

    Raises:
        QatError: An option or the `config` is not valid.

    Example:
        >>> output, (h, c) = qat.nn.LSTM(4, 8, peepholes=True)(torch.randn(5, 2, 4))
        >>> output.shape
        torch.Size([5, 2, 8])
    """


class LSTMCell(_Lstm, nn.LSTMCell):
    """`torch.nn.LSTMCell`, quantized as `qat.nn.LSTM` is.

    Args:
        *args, **kwargs: Those of `torch.nn.LSTMCell`.
        peepholes, cifg, layer_norm, cell_clip: As in `qat.nn.LSTM`.
        proj_clip: Refused, since a cell has no projection.
        config: Its settings, as for `qat.prepare`.

    Returns:
        A call gives what PyTorch's does, rounded.

    Raises:
        QatError: An option or the `config` is not valid.

    Example:
        >>> h, c = qat.nn.LSTMCell(4, 8, cifg=True)(torch.randn(2, 4))
        >>> h.shape
        torch.Size([2, 8])
    """


class GRU(_Gru, nn.GRU):
    """`torch.nn.GRU` with quantized weights and an int16 state, and with Keras's variants.

    Args:
        *args, **kwargs: Those of `torch.nn.GRU`.
        reset_after: False applies the reset gate to the state before the recurrent product.
        recurrent_activation: "sigmoid", or "hard_sigmoid" for `F.hardsigmoid` in both gates.
        config: Its settings, as for `qat.prepare`.

    Returns:
        A call gives what PyTorch's does, rounded.

    Raises:
        QatError: An option or the `config` is not valid.

    Example:
        >>> output, h = qat.nn.GRU(4, 8, reset_after=False)(torch.randn(5, 2, 4))
        >>> output.shape
        torch.Size([5, 2, 8])
    """


class GRUCell(_Gru, nn.GRUCell):
    """`torch.nn.GRUCell`, quantized as `qat.nn.GRU` is.

    Args:
        *args, **kwargs: Those of `torch.nn.GRUCell`.
        reset_after, recurrent_activation: As in `qat.nn.GRU`.
        config: Its settings, as for `qat.prepare`.

    Returns:
        A call gives what PyTorch's does, rounded.

    Raises:
        QatError: An option or the `config` is not valid.

    Example:
        >>> qat.nn.GRUCell(4, 8)(torch.randn(2, 4)).shape
        torch.Size([2, 8])
    """
