"""Asking this machine: its GPUs, its TensorRT libraries, its platform and its cores."""
