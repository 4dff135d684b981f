"""All that knows how Keras works inside: tracing, copying, the table of its classes, and its private attributes."""
