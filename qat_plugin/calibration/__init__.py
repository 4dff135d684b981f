"""Set ranges, and choose integer weights, from data and without training."""
