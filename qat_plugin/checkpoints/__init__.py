"""Load a weights file by key, wherever it has its quantizers."""
