"""From one Keras model to another: `quantize`, the move to another target, `strip` and `freeze`."""
