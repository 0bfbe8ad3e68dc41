"""Ranges to scales, fixed-point arithmetic and activation tables."""
