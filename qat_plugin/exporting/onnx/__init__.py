"""The `onnx` format. Our emitters write the ops of their table, and tf2onnx the rest."""
