"""What each program that loads an engine asks of it, and the files that it reads."""
