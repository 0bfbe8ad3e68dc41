"""What an op is, and how one is registered. Passes and modes know ops only through this package."""
