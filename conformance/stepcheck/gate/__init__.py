"""What makes a run fit to gate a pull request: a baseline, and an engine that repeats itself."""
