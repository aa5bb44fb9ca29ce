"""The modules that rewritten graphs call."""
