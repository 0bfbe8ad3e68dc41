"""WHILE loops, and the pass that finds them in a graph that was traced one turn after another."""
