import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qat_triton_kernels
from qat.kernels.fake_quant import fake_quantize
from tests.sweeps import in_the_sweep

pytest.importorskip("triton")


KERNELS = {
    name
    for path in Path(qat_triton_kernels.__file__).parent.glob("*.py")
    for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
}
DIVIDE = {"fake_quantize", "scale_gradient", "round_rows", "normalize", "quantize", "rounded_sum"}
DIVIDE |= {"layer_norm"}
STREAM = {*DIVIDE, "strided_mask", "mask_gradient", "moments", "gradient_sums", "gradients"}


@pytest.mark.parametrize("target", ["sm_90", *map(in_the_sweep, ["sm_75", "sm_80", "gfx942"])])
def test_kernels_compile_to_wide_loads_exact_division_tensor_cores_and_no_spills(target):
    # In a process of its own, since a kernel defined for the interpreter cannot be compiled.
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_all.py"), target]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    kernels = json.loads(output)
    assert {name for name, *_ in kernels} == KERNELS
    for name, shared_bytes, assembly in kernels:
        assert target in assembly
        assert re.search(r"vgpr_spill_count: +0\b| STACK:0 ", assembly), name
        assert shared_bytes <= 48 * 1024, name

    def having(pattern):
        return {
            name.removesuffix("_kernel") for name, _, code in kernels if re.search(pattern, code)
        }

    steps = {f"{cell}_{way}" for cell in ("lstm", "gru") for way in ("forward", "backward")}
    assert having(r"ld\.global\.v4|_load_dwordx4") >= STREAM | steps
    assert having(r"div\.rn\.f32|v_div_fixup_f32") >= DIVIDE
    if target != "sm_75":
        assert having(r"mma.*\.s8\.s8|v_mfma_i32") == {"products", "batch_matmul"}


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
