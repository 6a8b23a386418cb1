"""The functions that `farm` exports, and the types of their results."""
