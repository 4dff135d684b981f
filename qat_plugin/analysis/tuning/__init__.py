"""`tune`: the smallest model that keeps the user's own score."""
