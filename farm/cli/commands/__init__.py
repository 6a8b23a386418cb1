"""One module for each command, whose function `command` is its body."""
