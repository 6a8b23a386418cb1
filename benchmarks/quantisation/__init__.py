"""Pretrained models in int8. docs/quantization.md has the commands and the result."""
