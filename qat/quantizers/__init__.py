"""Observers, which choose the range of each activation, and weight quantizers."""
