"""GPU kernels and their launchers, a file per kernel. Installed as `qat_triton_kernels`."""
