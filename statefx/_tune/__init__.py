"""Times a whole step, and keeps what was found as a plan."""
