"""The mutation test of the export check: models, faults, and how one is planted in the other."""
