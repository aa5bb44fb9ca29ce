"""Brings the objects in version 1 pickles to their present form, as they are unpickled."""
