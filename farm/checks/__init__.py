"""Checks of engines on GPUs: which are due, what their results mean, and whether a failure stands."""
