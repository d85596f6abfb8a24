"""Traces the user's functions against a `Store`, keeps what they read and change, and checks types; resets."""
