"""Fetching a graph from a path, the model hub or S3, and pinning it to its hash."""
