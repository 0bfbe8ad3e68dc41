"""Speed against peers. Run `python -m benchmarks` in a clone."""
