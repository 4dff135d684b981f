"""A model as a program of ops with plain attributes. Nothing here knows Keras or a runtime."""
