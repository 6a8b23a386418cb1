"""The driver of a submit: its stages, from the options to the new step of a channel."""
