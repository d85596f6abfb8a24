"""The table of primitives, the one interpreter, and JAX's private imports."""
