"""Mechanical mutants of the reference: faults that nobody chose.

See docs/explanation/mutants.md.
"""
