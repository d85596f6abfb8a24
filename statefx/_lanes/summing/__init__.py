"""Adds up a result over the lanes, such as the gradient of a shared weight, with no copy of it for each lane."""
