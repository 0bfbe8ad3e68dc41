"""The extremes of the latest batches, times a factor that is trained (LSQ)."""

from qat.quantizers.observer import Observer, register_observer
from qat.quantizers.weights import LearnedWeightQuantizer


@register_observer("learned")
class LearnedObserver(Observer):
    weight_quantizer = LearnedWeightQuantizer
    learns_scales = True
