"""Pure tables and rules: GPUs, versions, precisions, and where an engine loads."""
