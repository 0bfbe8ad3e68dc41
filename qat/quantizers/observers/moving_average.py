"""A moving average of the batches' extremes."""

from qat.quantizers.observer import Observer, register_observer


@register_observer("ema")
class MovingAverageObserver(Observer):
    """It costs nothing beyond fake quantization, whose kernel finds the extremes anyway."""
