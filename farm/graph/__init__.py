"""Reading ONNX graphs without loading their weights."""
