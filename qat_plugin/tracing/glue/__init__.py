"""TensorFlow ops as Keras calls: what a block does between its layers, and what Keras 2 files hold."""
