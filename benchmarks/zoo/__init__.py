"""Pretrained models, exported as users export them, submitted, and compared on real inputs."""
