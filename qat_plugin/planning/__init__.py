"""Decide what is quantized, and on which grid, before any layer is touched."""
