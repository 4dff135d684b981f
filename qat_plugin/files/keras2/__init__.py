"""Keras 2 models and files, converted to Keras 3."""
