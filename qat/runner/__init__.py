"""Recipes, and the training runs that `qat run` makes of them."""
