"""Runs one lane's code on several lanes at once, in passes."""
