"""Measuring a prepared model against float, and showing the result."""
