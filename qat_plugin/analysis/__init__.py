"""Describe a quantized model."""
