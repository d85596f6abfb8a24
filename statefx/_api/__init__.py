"""The core's public functions, their docstrings, and the checks of their arguments."""
