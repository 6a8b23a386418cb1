"""Pretrained ResNet-50 in int8 and fp8. docs/quantization.md has the commands and the result."""
