"""The class of a flattened quantized model."""
