import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qat.kernels.fake_quant import fake_quantize

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_kernels_compile_to_wide_loads_exact_division_tensor_cores_and_no_spills(target):
    # In a process of its own, since a kernel defined for the interpreter cannot be compiled.
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_all.py"), target]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    kernels = json.loads(output)
    assert len(kernels) == 19
    wide_load, division = (
        ("_load_dwordx4", "v_div_fixup_f32")
        if target == "gfx942"
        else ("ld.global.v4", "div.rn.f32")
    )
    for name, assembly in kernels.items():
        assert target in assembly
        assert re.search(r"vgpr_spill_count: +0\b| STACK:0 ", assembly)
        if name.startswith("steps"):
            assert wide_load in assembly
            assert ("v_mfma" if target == "gfx942" else "mma.sync") in assembly
            continue
        assert wide_load in assembly or name.endswith("False")
        assert division in assembly or name.startswith("mask_gradient")


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 32 * 2**30,
    reason="needs a GPU with 32 GiB free",
)
def test_more_than_2_to_the_32_elements_on_cuda():
    x = torch.zeros(2**32 + 4096, dtype=torch.float16, device="cuda")
    x[-1] = 1.3
    y, min_max = fake_quantize(x, torch.tensor([0.5, -2, 3], device="cuda"))
    assert (float(y[-1]), float(y[4095])) == (1.5, 0)
    assert min_max.tolist() == [[0, float(x[-1])]]
