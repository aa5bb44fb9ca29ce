"""One package or module for each runtime, imported on use."""
