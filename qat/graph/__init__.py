"""From one real call to a trace, and from the trace to a plan."""
