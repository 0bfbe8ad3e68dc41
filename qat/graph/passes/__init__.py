"""Each pass takes a plan and returns a new one. `planner.py` lists them in order."""
