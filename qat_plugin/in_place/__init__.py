"""Blocks and classes that stay as they are, and are quantized where they stand."""
