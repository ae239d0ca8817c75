"""Measurements of the suite and of the reference."""
