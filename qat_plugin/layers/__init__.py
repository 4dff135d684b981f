"""The layers that a quantized or frozen model is made of."""
