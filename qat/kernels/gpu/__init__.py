"""The Triton back ends, which launch `qat_triton_kernels`. Each is imported on first use."""
