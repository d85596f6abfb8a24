"""`cond`, `switch` and resets: trace branches once, keep what is read and changed, check types."""
