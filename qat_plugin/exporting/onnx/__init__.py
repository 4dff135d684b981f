"""The `onnx` format: tf2onnx converts the float ops, and the integers are put in afterwards."""
