"""Notice when rounding has ruined a model, find the tensor that did it, and say what heals it."""
