"""Running the user's `forward` under a plan."""
