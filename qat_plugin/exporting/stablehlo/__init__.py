"""MLIR text with quantized types, from a model for the target `litert`."""
