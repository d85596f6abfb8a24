"""Looking at, and timing, a whole compiled step."""
