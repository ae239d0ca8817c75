"""Runs as JSON Lines files, which the checker can judge without the engine."""
