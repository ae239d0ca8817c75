"""Bugs that real engines have shipped, put back into their pinned releases.

`python -m benchmarks.shipped` says how soon the search reaches, triggers and detects each.
docs/explanation/shipped-bugs.md has the method, and says how to add one.
"""
