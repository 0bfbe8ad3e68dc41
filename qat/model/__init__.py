"""The state that `prepare` puts on a model: its plans, ranges, checkpoints and copies."""

from qat import ops  # noqa: F401 (importing the ops registers them)
