"""The class names and the preprocessing that a file carries for its application."""
