"""Whether two runtimes give the same integers for a node, and scales at which they do."""
