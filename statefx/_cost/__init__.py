"""Device constants, the estimate of a branch's work, and the choice of a lowering."""
