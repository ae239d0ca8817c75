"""Faulty engines."""
