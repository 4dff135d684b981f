"""The `tensorrt` format: an engine built from the ONNX graph, and the evidence that it is INT8."""
