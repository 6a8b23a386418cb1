"""Changes to a graph before TensorRT sees it."""
