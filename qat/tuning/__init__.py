"""`tune`: recovering accuracy from unlabelled batches, with no training loop."""
