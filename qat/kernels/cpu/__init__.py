"""The Numba back ends. Each is imported on first use, since Numba is slow to import."""
