"""What each operator means: its arguments and rules, its NumPy reference, and data that tests it hard."""
