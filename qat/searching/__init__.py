"""`search`: mixed precisions within bounds on the bytes and on the error."""
