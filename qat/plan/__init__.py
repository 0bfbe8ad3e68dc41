"""Interception, recording, folding and fusion, and the passes that run a plan."""
