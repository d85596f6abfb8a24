"""Finds the Python objects in which frameworks keep state, and tells how they changed."""
