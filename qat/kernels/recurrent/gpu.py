"""The Triton back end, for CUDA and ROCm."""

from collections.abc import Callable
from typing import Any

import torch

from qat_triton_kernels.gru import launch_gru_backward, launch_gru_forward
from qat_triton_kernels.lstm import launch_lstm_backward, launch_lstm_forward


def _on_their_device(launcher: Callable[..., None]) -> Callable[..., None]:
    def launch(given: Any, *rest: Any) -> None:
        with torch.cuda.device_of(given.sums):
            launcher(given, *rest)

    return launch


lstm_forward = _on_their_device(launch_lstm_forward)
lstm_backward = _on_their_device(launch_lstm_backward)
gru_forward = _on_their_device(launch_gru_forward)
gru_backward = _on_their_device(launch_gru_backward)
