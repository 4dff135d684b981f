"""Notice when rounding has ruined a model, find the tensor that did it, and say how to fix it."""
