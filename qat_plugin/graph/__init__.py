"""Trace and rebuild: the only place that knows how Keras graphs behave."""
