"""The extremes of the latest batches. Stored configs know it by the name of a moving average."""

from qat.quantizers.observer import Observer, register_observer


@register_observer("ema")
class RecentMinMaxObserver(Observer):
    """It costs nothing beyond fake quantization, whose kernel finds the extremes anyway."""
