"""Short cuts through a call, each for particular ops. `QAT_FAST_PATHS=0` turns them all off."""

import torch

from qat.execute.mode import FastPath, Mode
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.execute.modes.integer import IntegerMode
from qat.fastpaths.all_weights import AllWeights
from qat.fastpaths.channels_last import ChannelsLast
from qat.fastpaths.fused_norm import FusedNorm
from qat.fastpaths.integer_only import IntegerOnly
from qat.fastpaths.one_pass_weights import OnePassWeights
from qat.fastpaths.program_cache import ProgramCache
from qat.fastpaths.recurrent_weights import RecurrentWeights
from qat.fastpaths.rounded_again import RoundedAgain
from qat.fastpaths.rounded_at_once import RoundedAtOnce
from qat.intercept.forward import PatchedForward
from qat.kernels import fast_paths
from qat.torch_compat.fsdp import has_units


def fast_paths_for(
    mode: Mode, forward: PatchedForward, programs: ProgramCache, is_float32: bool
) -> list[FastPath]:
    """In the order in which they are offered each site."""
    if not fast_paths.ENABLED or torch.compiler.is_compiling():
        return []
    if has_units(mode.model.modules.values()):  # FSDP2 frees weights that a placeholder may need
        return []
    if isinstance(mode, FakeQuantMode):
        layout = ChannelsLast(mode, forward)
        norms = [] if mode.is_strict else [FusedNorm(mode), RoundedAgain(mode)]
        if mode.opening.blanks is None:  # which only a GPU has
            return [layout, *norms, OnePassWeights(mode, layout, None)]
        ahead = AllWeights(mode, forward.path)
        weights = OnePassWeights(mode, layout, ahead), RecurrentWeights(mode, ahead)
        return [layout, *norms, ahead, *weights, RoundedAtOnce(mode)]
    if isinstance(mode, IntegerMode) and is_float32 and not torch.is_grad_enabled():
        layout = ChannelsLast(mode, forward)
        return [IntegerOnly(mode, layout, programs), layout]
    return []
