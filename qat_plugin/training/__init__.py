"""From a float model to a trained quantized one."""
