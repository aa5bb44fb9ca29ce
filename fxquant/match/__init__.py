"""The pattern language, the matcher and the registry."""
