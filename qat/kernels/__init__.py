"""Fused ops behind one interface, with Triton, Numba and plain PyTorch back ends."""
