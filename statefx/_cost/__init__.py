"""Platforms, prices, and the choice of a lowering."""
