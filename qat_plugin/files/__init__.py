"""Opening saved models of Keras 3 and Keras 2, and converting live Keras 2 models."""
