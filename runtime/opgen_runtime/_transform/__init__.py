"""A user's function as data: tracing it, writing it down, and evaluating it with NumPy."""
