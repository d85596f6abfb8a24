"""Describes a whole compiled step."""
