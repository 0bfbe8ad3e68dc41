"""Other people's architectures, unedited and with random weights: train, export and verify."""
