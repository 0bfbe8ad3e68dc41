"""From the graph of a whole sequence to one that takes a few frames a call and keeps states."""
