"""Where lanes and weights lie on a mesh, and which collectives may run there."""
