"""The built-in recipes, with their models and data readers. Installed as `qat_recipes`."""
