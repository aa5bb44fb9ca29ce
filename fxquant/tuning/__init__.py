"""Searches for the settings that meet a goal."""
