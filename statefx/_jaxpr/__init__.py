"""The table of primitives, the interpreter, and what they tell about a jaxpr."""
