"""Getting between a model and its own `forward`, and following tensors through it."""
