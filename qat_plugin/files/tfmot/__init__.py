"""Models of the TensorFlow Model Optimization Toolkit, with their trained ranges."""
