"""Checking kernels against their NumPy references."""
