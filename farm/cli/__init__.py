"""The `farm` command: options and printing, on top of `farm.api`."""
