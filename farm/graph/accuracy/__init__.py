"""Running a graph on the CPU, and comparing outputs with it."""
