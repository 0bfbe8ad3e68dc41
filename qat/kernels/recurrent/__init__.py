"""A recurrent layer's steps over a whole sequence, with a hand-written backward pass.

Everything is float32 and time-major. States are rounded and clamped to rows of (scale, low, high)
in real units, where a scale of zero only clamps; the gradient stops at the clamp. Sums saturate as
the runtime's do, and there the gradient passes, so that a saturated gate can come back.
"""
