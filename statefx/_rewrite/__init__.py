"""Turns the plain conditionals, selects and loops of a traced function into statefx's."""
