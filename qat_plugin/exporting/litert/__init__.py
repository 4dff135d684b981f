"""The `litert` format, written op by op so that no converter chooses a scale or a zero point."""
