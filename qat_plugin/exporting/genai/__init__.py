"""The `onnx_genai` format: a folder that ONNX Runtime GenAI generates from."""
