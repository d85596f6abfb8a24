"""Runs a function on some of the lanes of a batch. A lane is one element of a `vmap`."""
