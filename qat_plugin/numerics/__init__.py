"""Number formats, fake quantization and range estimators: pure functions that know nothing of models."""
