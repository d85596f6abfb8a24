"""Ways to run a conditional, each a function in plain JAX. Differentiation is over by now."""
