"""Freeze, write one of the formats, and verify the result."""
