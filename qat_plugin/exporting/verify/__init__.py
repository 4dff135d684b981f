"""Check an exported file against the model."""
