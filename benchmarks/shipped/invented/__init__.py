"""Bugs that no release is known to have had, in the same code and by the same means."""
