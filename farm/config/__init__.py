"""Job files and device files, and the registry of models and targets."""
