"""Which rule owns which values of the optimizers, from which peaks, and who else may write them."""
