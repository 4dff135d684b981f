"""An engine built from the ONNX graph, and the evidence that it is INT8. Only `engine` needs Keras."""
