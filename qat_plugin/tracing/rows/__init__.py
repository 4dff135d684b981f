"""What the rows of `table` do to make an op from a call."""
