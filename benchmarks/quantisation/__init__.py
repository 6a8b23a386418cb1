"""Pretrained models in int8. docs/benchmarks.md has the result."""
