"""Traces the user's functions against a `Store`, and keeps what they read and change."""
