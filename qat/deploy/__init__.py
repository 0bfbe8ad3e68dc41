"""From a prepared model to a file, and checking that file on its runtime."""
