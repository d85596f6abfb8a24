"""Finds a model's Python objects, notices their edits, and undoes them."""
