"""JAX's private imports, and what differs between its versions."""
